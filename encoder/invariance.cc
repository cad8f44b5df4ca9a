#include "encoder/invariance.h"

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace ringattn::encoder {
namespace {

// The others leave their products to a library, which chooses by the sizes of the whole batch.
bool IsInvariant(KernelKind kernel) {
  return kernel == KernelKind::kHopper || kernel == KernelKind::kPortable ||
         kernel == KernelKind::kCpu;
}

template <typename... Parts>
absl::Status Refuse(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat("--batch-invariant ", parts...));
}

}  // namespace

absl::StatusOr<KernelKind> InvariantKernel(const kernels::DeviceInfo& device, DType dtype) {
  for (const KernelKind kernel : kernels::KernelsFor(device)) {
    const bool takes_type = dtype != DType::kF32 || kernels::CapabilitiesOf(kernel).takes_f32;
    if (takes_type && IsInvariant(kernel)) return kernel;
  }
  return Refuse("cannot run in ", std::string(Name(dtype)), " on the ", device.name,
                ": a GPU needs a --dtype of 16 bits, and compute capability 8.0 or later");
}

absl::Status MakeInvariant(const kernels::DeviceInfo& device, DType dtype, PassOptions& options) {
  if (options.sage) return Refuse("cannot be combined with sage");
  if (options.layout.mesh.ranks() > 1 && options.lengths.size() > 1) {
    return Refuse("takes one sequence at a time on several ranks, but the batch has ",
                  options.lengths.size());
  }
  if (options.kernel == KernelKind::kAuto) {
    ASSIGN_OR_RETURN(options.kernel, InvariantKernel(device, dtype));
  }
  ASSIGN_OR_RETURN(const KernelKind kernel, kernels::ChooseKernel(device, dtype, options.kernel));
  if (IsInvariant(kernel)) return absl::OkStatus();
  return Refuse("cannot be combined with the ", std::string(Name(kernel)), " kernel");
}

}  // namespace ringattn::encoder
