// sentence-transformers' Dense modules, which map pooled vectors. They run in fp32 in every model.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "encoder/checkpoint/sentence_files.h"
#include "encoder/checkpoint/weights.h"

namespace ringattn::encoder {

class Projection {
 public:
  // `modules` may be empty. It keeps all the device memory that Apply needs.
  static absl::StatusOr<Projection> Load(kernels::Device& device, int width,
                                         std::span<const DenseModule> modules);

  bool empty() const { return layers_.empty(); }
  int outputs() const { return outputs_; }

  // From [vectors, width] to [vectors, outputs].
  absl::StatusOr<std::vector<float>> Apply(std::vector<float> vectors) const;

 private:
  struct Layer {
    DenseModule module;
    Affine weights;
  };

  absl::StatusOr<std::vector<float>> Apply(const Layer& layer, std::span<const float> in) const;

  kernels::Device* device_ = nullptr;
  int outputs_ = 0;
  std::vector<Layer> layers_;
  std::unique_ptr<kernels::EncoderOps> ops_;
  kernels::Buffer in_;
  kernels::Buffer out_;
};

}  // namespace ringattn::encoder
