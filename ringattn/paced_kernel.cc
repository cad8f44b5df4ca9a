#include "ringattn/paced_kernel.h"

#include <utility>

#include "base/status_macros.h"
#include "ringattn/plan/slices.h"

namespace ringattn::internal {
namespace {

class PacedKernel final : public kernels::BlockKernel {
 public:
  PacedKernel(Pacer& pacer, std::unique_ptr<BlockKernel> kernel, SlicedSchedule slices,
              double flops_per_pair, bool on_side_queue)
      : pacer_(pacer),
        kernel_(std::move(kernel)),
        pairs_(std::move(slices.pairs)),
        step_starts_(std::move(slices.step_starts)),
        flops_per_pair_(flops_per_pair),
        on_side_queue_(on_side_queue) {}

  absl::Status Run(int step, const kernels::Operands& operands) override {
    for (int slice = step_starts_[step]; slice < step_starts_[step + 1]; ++slice) {
      const absl::StatusOr<bool> wanted =
          pacer_.Admit(pairs_[slice] * flops_per_pair_, on_side_queue_);
      if (!wanted.value_or(false)) return wanted.status();
      RETURN_IF_ERROR(kernel_->Run(slice, operands));
    }
    return absl::OkStatus();
  }

 private:
  Pacer& pacer_;
  const std::unique_ptr<BlockKernel> kernel_;
  const std::vector<double> pairs_;
  const std::vector<int> step_starts_;
  const double flops_per_pair_;
  const bool on_side_queue_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<kernels::BlockKernel>> PreparePacedAttention(
    kernels::Device& device, Pacer* pacer, KernelKind kind,
    const kernels::AttentionProblem& problem, const kernels::BlockSchedule& schedule,
    bool on_side_queue) {
  if (pacer == nullptr) return device.PrepareAttention(kind, problem, schedule);
  SlicedSchedule slices = CutIntoSlices(schedule, problem.mask,
                                        SliceSizeFor(device.info(), problem, pacer->slice_flops()));
  ASSIGN_OR_RETURN(auto kernel, device.PrepareAttention(kind, problem, slices.schedule));
  return std::make_unique<PacedKernel>(*pacer, std::move(kernel), std::move(slices),
                                       FlopsPerPair(problem), on_side_queue);
}

}  // namespace ringattn::internal
