// The one forward pass, which runs any Architecture on one rank's shard of a batch.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "encoder/network.h"
#include "ringattn/context_executor.h"
#include "ringattn/executor.h"

namespace ringattn::encoder {

// Attention takes the whole shard. All that lies between one attention and the next runs on a chunk
// of tokens at a time, which bounds its memory. Methods queue their work and do not wait for it.
class Layers {
 public:
  // Adds to the fields of `info` that bound a pass's memory.
  static void CountMemory(const Architecture& architecture, DeviceKind device, ModelInfo& info);

  // Has the network's operations find the fastest way to run each of its products.
  static absl::Status Tune(const Network& network);

  // The arguments outlive it.
  Layers(const Network& network, const internal::Group& group, const PassOptions& options,
         std::span<const TokenRange> shard);

  // Allocates all that the others need, and does not communicate.
  absl::Status Reserve();

  // Both are collective. After Embed, the layers run in order.
  absl::Status Embed(std::span<const int32_t> ids);
  absl::Status Run(int layer);

  // How many of the layers the options call for.
  int depth() const;

  KernelKind kernel() const;
  double flops_per_layer() const;  // At most.

  // The hidden state after the latest layer, from `row` on.
  const std::byte* hidden(int64_t row) const { return At(kStream, row); }

 private:
  // Those before kBranch have a row for each token, and the rest for each in a chunk.
  enum Tensor {
    kIds,
    kPositions,
    kTypes,
    kStream,
    kQkv,
    kAttended,
    kBranch,
    kInner,
    kGated,
    kFp8,
    kRowScales,
    kBlockScales,
    kTensors
  };

  // A chunk's rows on their way into a product. With scales they are FP8.
  struct Input {
    const void* values = nullptr;
    const float* scales = nullptr;
    bool blocks = false;
  };

  struct Chunk {
    int64_t row = 0;
    int64_t rows = 0;
  };

  struct Kind {
    std::unique_ptr<internal::Executor> executor;
    std::unique_ptr<internal::ContextExecutor> follower;  // In its place, after a prefix.
    kernels::Buffer angles;                               // Empty without rotary positions.
  };

  // Each tensor's bytes a row, from which the memory is both counted and allocated.
  static std::array<int64_t, kTensors> RowBytes(const Architecture& architecture,
                                                const ModelInfo& info);

  // Calls `run` for each chunk that the group's pacer admits.
  absl::Status ForEachChunk(absl::FunctionRef<absl::Status(const Chunk&)> run);
  absl::Status UploadTokens(std::span<const int32_t> ids);
  absl::Status FillAngles(const RotarySpec& rotary, float* angles);
  absl::Status PrepareAttention(const internal::ValidSpec& spec, int kind);
  AttentionTensors TensorsOf(int layer) const;
  absl::Status Attend(int layer);
  absl::StatusOr<Input> FeedForward(int layer, const Chunk& chunk);
  absl::Status ProjectQkv(int layer, const Chunk& chunk, Input in);
  absl::StatusOr<Input> Expand(int layer, const Chunk& chunk, Input in);
  absl::Status Multiply(kernels::LinearArgs args, Input in);
  absl::StatusOr<const void*> AddToStream(const LinearSpec& spec, const Affine& weights,
                                          const std::optional<NormSpec>& norm,
                                          const Affine& norm_weights, const Chunk& chunk, Input in);
  absl::StatusOr<Input> NormStream(const NormSpec& spec, const Affine& weights, const Chunk& chunk,
                                   const void* branch, bool in_fp8);

  template <typename T = std::byte>
  T* At(Tensor tensor, int64_t row = 0) const {
    return reinterpret_cast<T*>(memory_.data() + offsets_[tensor] + row * row_bytes_[tensor]);
  }

  const Architecture& architecture_;
  const Weights& weights_;
  const DType dtype_;
  kernels::Device& device_;
  kernels::EncoderOps& ops_;
  Mixture* const mixture_;
  const internal::Group& group_;
  const PassOptions& options_;
  const std::span<const TokenRange> shard_;
  const int64_t rows_;
  const int64_t longest_;       // Of the sequences, with any prefix.
  const double flops_per_row_;  // Of one layer's matrices.
  const std::array<int64_t, kTensors> row_bytes_;

  std::vector<Chunk> chunks_;
  kernels::Buffer memory_;
  std::array<int64_t, kTensors> offsets_ = {};
  std::vector<Kind> kinds_;  // As Architecture::kinds.
};

}  // namespace ringattn::encoder
