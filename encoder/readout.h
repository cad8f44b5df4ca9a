// The steps from pooled vectors to embeddings or logits: sentence-transformers' later modules, or a
// classifier's head. They run in fp32 in every model.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "encoder/architecture.h"
#include "encoder/checkpoint/weights.h"

namespace ringattn::encoder {

void Apply(Function function, std::span<float> values);

class Readout {
 public:
  // `width` is the model's, and `checkpoint` its tensors, or null if they are random. It keeps all
  // the device memory that Apply needs.
  static absl::StatusOr<Readout> Load(kernels::Device& device, ReadoutSpec spec, int width,
                                      Tensors* checkpoint, bool batch_invariant);

  const ReadoutSpec& spec() const { return spec_; }
  int outputs() const { return widths_.back(); }

  // From the vectors of the spec's poolings to [vectors, outputs].
  absl::StatusOr<std::vector<float>> Apply(std::vector<float> vectors) const;

 private:
  absl::Status LoadStep(const StepSpec& step, Tensors* checkpoint);
  absl::StatusOr<std::vector<float>> RunOnDevice(size_t step, std::span<const float> in) const;

  kernels::Device* device_ = nullptr;
  ReadoutSpec spec_;
  std::vector<Affine> weights_;  // Of each step.
  std::vector<int> widths_;      // Of each step's input, and then of the result.
  std::unique_ptr<kernels::EncoderOps> ops_;
  kernels::Buffer in_;
  kernels::Buffer out_;
};

}  // namespace ringattn::encoder
