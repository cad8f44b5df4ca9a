// The implementations behind EncoderOps::Create.
#pragma once

#include <memory>

#include "kernels/encoder/ops.h"

namespace ringattn::kernels {

std::unique_ptr<EncoderOps> CreateCpuEncoderOps(Device& device, DType dtype, bool batch_invariant);
absl::StatusOr<std::unique_ptr<EncoderOps>> CreateCudaEncoderOps(Device& device, DType dtype,
                                                                 bool batch_invariant);

// Whether the products of hopper/ run there.
bool HasHopperProducts(const DeviceInfo& device, DType dtype);

// For an operation in FP8 that MultipliesInFp8 did not allow.
absl::Status NoFp8();

}  // namespace ringattn::kernels
