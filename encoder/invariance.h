// What a pass must keep to, for a sequence to give the same bits alone and in any batch.
#pragma once

#include "absl/status/statusor.h"
#include "encoder/encoder.h"

namespace ringattn::encoder {

// The device's first attention kernel that treats each sequence by itself.
absl::StatusOr<KernelKind> InvariantKernel(const kernels::DeviceInfo& device, DType dtype);

// Settles the kernel, and refuses by name an option under which the batch would matter.
absl::Status MakeInvariant(const kernels::DeviceInfo& device, DType dtype, PassOptions& options);

}  // namespace ringattn::encoder
