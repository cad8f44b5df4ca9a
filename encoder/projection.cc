#include "encoder/projection.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace ringattn::encoder {
namespace {

constexpr int64_t kRoundVectors = 256;

}  // namespace

absl::StatusOr<Projection> Projection::Load(kernels::Device& device, int width,
                                            std::span<const DenseModule> modules) {
  Projection projection;
  projection.device_ = &device;
  projection.outputs_ = width;
  if (modules.empty()) return projection;
  int64_t widest = width;
  for (const DenseModule& module : modules) {
    if (module.linear.inputs != projection.outputs_) {
      return absl::InvalidArgumentError(absl::StrCat(
          (module.folder / "config.json").string(), ": in_features is ", module.linear.inputs,
          ", but the module before it gives ", projection.outputs_, " values"));
    }
    ASSIGN_OR_RETURN(const TensorIndex tensors, IndexTensors(module.folder));
    ASSIGN_OR_RETURN(Affine weights, LoadLinear(device, module.linear, DType::kF32, tensors));
    projection.layers_.push_back({module, std::move(weights)});
    projection.outputs_ = module.linear.outputs();
    widest = std::max<int64_t>(widest, projection.outputs_);
  }
  ASSIGN_OR_RETURN(projection.ops_, kernels::EncoderOps::Create(device, DType::kF32));
  ASSIGN_OR_RETURN(projection.in_, device.Allocate(kRoundVectors * widest * sizeof(float)));
  ASSIGN_OR_RETURN(projection.out_, device.Allocate(kRoundVectors * widest * sizeof(float)));
  return projection;
}

absl::StatusOr<std::vector<float>> Projection::Apply(std::vector<float> vectors) const {
  for (const Layer& layer : layers_) {
    ASSIGN_OR_RETURN(vectors, Apply(layer, vectors));
  }
  return vectors;
}

absl::StatusOr<std::vector<float>> Projection::Apply(const Layer& layer,
                                                     std::span<const float> in) const {
  const int inputs = layer.module.linear.inputs;
  const int outputs = layer.module.linear.outputs();
  const int64_t vectors = std::ssize(in) / inputs;
  std::vector<float> out(vectors * outputs);
  for (int64_t first = 0; first < vectors; first += kRoundVectors) {
    const int64_t rows = std::min(kRoundVectors, vectors - first);
    RETURN_IF_ERROR(
        device_->Upload(in_.data(), &in[first * inputs], rows * inputs * sizeof(float)));
    RETURN_IF_ERROR(
        ops_->Linear(Product(layer.module.linear, layer.weights, rows, in_.data(), out_.data())));
    RETURN_IF_ERROR(
        device_->Download(&out[first * outputs], out_.data(), rows * outputs * sizeof(float)));
  }
  if (layer.module.tanh) {
    for (float& value : out) value = std::tanh(value);
  }
  return out;
}

}  // namespace ringattn::encoder
