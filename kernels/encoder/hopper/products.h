// The encoder's products on a Hopper GPU, in 16 bits or FP8, with what follows each fused into it.
#pragma once

#include <vector>

#include "kernels/encoder/hopper/variant.h"

namespace ringattn::kernels::encoder_cuda {

class HopperProducts {
 public:
  // Loads the code of every variant, so that no later size waits for it.
  static absl::StatusOr<HopperProducts> Create(Device& device, DType dtype);

  // Whether it can multiply these sizes, and whether it can then also apply their gate or rotation.
  // The number of rows has no say in either.
  static bool Takes(const LinearArgs& args);
  static bool Finishes(const LinearArgs& args);

  absl::Status Run(const LinearArgs& args) const;

 private:
  HopperProducts(Device& device, std::vector<ProductVariant> variants)
      : device_(&device), variants_(std::move(variants)) {}

  Device* device_;
  std::vector<ProductVariant> variants_;
};

}  // namespace ringattn::kernels::encoder_cuda
