// Pools hidden states that are sharded over ranks.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "encoder/encoder.h"
#include "kernels/encoder/ops.h"

namespace ringattn::encoder {

// Every pooling is a mean over some of a sequence's tokens. The device sums short pieces of those
// in fp32, and the host adds up the pieces and then the ranks in a fixed order, in fp64. So every
// rank gets the same bits, and the error does not grow with the length. It works in rounds, so its
// device memory does not grow with the number of spans.
class Pooler {
 public:
  static int64_t MostBytes(int width);

  // `pooling` is not kNone. With no span, each whole sequence is one.
  static absl::StatusOr<Pooler> Create(kernels::Device& device, Pooling pooling, int width,
                                       const PassOptions& options, std::vector<TokenRange> shard);

  // Collective. Gives [spans, width] for this rank's [rows, width] `hidden`.
  absl::StatusOr<std::vector<float>> Pool(kernels::EncoderOps& ops, const internal::Group& group,
                                          const void* hidden) const;

 private:
  struct Piece {
    kernels::RowRange rows;
    int64_t span = 0;
  };

  Pooler() = default;

  void AddPieces(const Span& span, int64_t index, std::vector<Piece>& pieces) const;
  absl::StatusOr<std::vector<float>> Sum(kernels::EncoderOps& ops, const void* hidden,
                                         std::span<const Piece> pieces) const;
  absl::StatusOr<std::vector<float>> OwnShare(kernels::EncoderOps& ops, const void* hidden,
                                              std::span<const Span> spans) const;

  kernels::Device* device_ = nullptr;
  int width_ = 0;
  std::vector<TokenRange> shard_;
  std::vector<Span> averaged_;  // The tokens that each vector is the mean of.
  int64_t most_pieces_ = 0;     // That the two buffers hold.
  kernels::Buffer ranges_;
  kernels::Buffer sums_;
};

// Keeps the `kept` leading values of each row.
void ShortenRows(std::vector<float>& rows, int width, int kept);

// Scales each row to length 1, as torch.nn.functional.normalize does.
void NormalizeRows(std::span<float> rows, int width);

}  // namespace ringattn::encoder
