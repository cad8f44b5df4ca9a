#include "kernels/dispatch.h"

#ifdef RINGATTN_CUDA
#include "kernels/cudnn/attention.h"
#endif

namespace ringattn::kernels {

absl::StatusOr<KernelKind> ChooseKernel(Device& device, const AttentionProblem& problem,
                                        [[maybe_unused]] const BlockSchedule& schedule,
                                        KernelKind first) {
  absl::StatusOr<KernelKind> kind = ChooseKernel(device.info(), problem.dtype, first);
#ifdef RINGATTN_CUDA
  if (kind.ok() && *kind == KernelKind::kCudnn && !cudnn::Takes(device, problem, schedule)) {
    return KernelKind::kPortable;
  }
#endif
  return kind;
}

}  // namespace ringattn::kernels
