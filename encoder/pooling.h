// Pools hidden states that are sharded over ranks.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "encoder/encoder.h"
#include "kernels/encoder/ops.h"

namespace ringattn::encoder {

// The tokens of each vector: the options' spans, or else each whole sequence.
absl::StatusOr<std::vector<Span>> SpansOf(const PassOptions& options);

// Every pooling is a scaled sum or a maximum over some of a sequence's tokens. The device reduces
// short pieces of those in fp32, and the host combines the pieces and then the ranks in a fixed
// order, in fp64. So every rank gets the same bits, and the error does not grow with the length. It
// works in rounds, so its device memory does not grow with the number of spans.
class Pooler {
 public:
  static int64_t MostBytes(int width);

  // With room for `spans`, or for parts of them.
  static absl::StatusOr<Pooler> Create(kernels::Device& device, kernels::EncoderOps& ops, int width,
                                       std::span<const Span> spans, std::vector<TokenRange> shard);

  // Collective. Gives [spans, poolings, width] for this rank's [rows, width] `hidden`.
  absl::StatusOr<std::vector<float>> Pool(const internal::Group& group, const void* hidden,
                                          std::span<const Span> spans,
                                          std::span<const Pooling> poolings) const;

 private:
  struct Piece {
    kernels::RowRange rows;
    int64_t span = 0;
  };

  Pooler() = default;

  void AddPieces(const Span& span, int64_t index, std::vector<Piece>& pieces) const;
  absl::StatusOr<std::vector<float>> Reduce(const void* hidden, std::span<const Piece> pieces,
                                            kernels::Reduction reduction) const;
  absl::StatusOr<std::vector<float>> OwnShare(const void* hidden, std::span<const Span> spans,
                                              Pooling pooling) const;

  kernels::Device* device_ = nullptr;
  kernels::EncoderOps* ops_ = nullptr;
  int width_ = 0;
  std::vector<TokenRange> shard_;
  int64_t most_pieces_ = 0;  // That the two buffers hold.
  kernels::Buffer ranges_;
  kernels::Buffer totals_;
};

// Keeps the `kept` leading values of each row.
void ShortenRows(std::vector<float>& rows, int width, int kept);

// Scales each row to length 1, as torch.nn.functional.normalize does.
void NormalizeRows(std::span<float> rows, int width);

}  // namespace ringattn::encoder
