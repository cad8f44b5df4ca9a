// The feed-forward part of a layer that has experts. Each rank routes its own tokens.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "encoder/architecture.h"
#include "encoder/checkpoint/weights.h"
#include "kernels/encoder/experts.h"

namespace ringattn::encoder {

// It keeps all the device memory that Run needs. Passes share that, as Run never pauses.
class Mixture {
 public:
  // Null for a model without experts. `ops` outlives it. It takes fewer rows at a time where that
  // keeps their memory within `most_bytes`.
  static absl::StatusOr<std::unique_ptr<Mixture>> Create(kernels::Device& device,
                                                         kernels::EncoderOps& ops, DType dtype,
                                                         const Architecture& architecture,
                                                         int64_t most_bytes);

  // Queues the layer's experts on [rows, width] values, which their output replaces.
  absl::Status Run(const LayerSpec& spec, const ExpertWeights& weights, int64_t rows,
                   std::byte* values);

 private:
  Mixture(kernels::EncoderOps& ops, DType dtype, int width, int64_t most_rows)
      : ops_(ops), dtype_(dtype), width_(width), most_rows_(most_rows) {}

  kernels::RoutingSizes SizesOf(const ExpertsSpec& spec, int64_t rows) const;
  absl::Status Reserve(kernels::Device& device, const ExpertsSpec& spec, int64_t most_bytes);
  absl::Status RunChunk(const LayerSpec& spec, const ExpertWeights& weights, int64_t rows,
                        void* values);

  kernels::EncoderOps& ops_;
  const DType dtype_;
  const int width_;
  int64_t most_rows_;
  std::unique_ptr<kernels::ExpertOps> expert_ops_;

  kernels::Buffer logits_;
  kernels::Buffer choices_, shares_, pair_slots_, slot_rows_, tile_experts_;  // Of a Routing.
  kernels::Buffer sorted_, inner_, gated_;  // Each has a row for each slot.
};

}  // namespace ringattn::encoder
