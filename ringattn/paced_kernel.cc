#include "ringattn/paced_kernel.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "kernels/items.h"
#include "ringattn/plan/slices.h"

namespace ringattn::internal {
namespace {

class PacedKernel final : public kernels::BlockKernel {
 public:
  PacedKernel(Pacer& pacer, std::unique_ptr<BlockKernel> kernel, const SlicedSchedule& slices,
              double flops_per_pair, bool on_side_queue)
      : pacer_(pacer), kernel_(std::move(kernel)), on_side_queue_(on_side_queue) {
    for (size_t step = 0; step + 1 < slices.step_starts.size(); ++step) {
      std::vector<Launch>& launches = steps_.emplace_back();
      for (int slice = slices.step_starts[step]; slice < slices.step_starts[step + 1]; ++slice) {
        const double flops = slices.pairs[slice] * flops_per_pair;
        const double share = pacer.slice_flops() / std::max(flops, pacer.slice_flops());
        for (const kernels::StepPart& part : kernel_->Parts(slice, share)) {
          launches.push_back({slice, part, flops * part.share});
        }
      }
    }
  }

  absl::Status Run(int step, const kernels::Operands& operands) override {
    for (const Launch& launch : steps_[step]) {
      const absl::StatusOr<bool> wanted = pacer_.Admit(launch.flops, on_side_queue_);
      if (!wanted.value_or(false)) return wanted.status();
      RETURN_IF_ERROR(kernel_->RunPart(launch.slice, launch.part, operands));
    }
    return absl::OkStatus();
  }

 private:
  struct Launch {
    int slice;
    kernels::StepPart part;
    double flops;
  };

  Pacer& pacer_;
  const std::unique_ptr<BlockKernel> kernel_;
  const bool on_side_queue_;
  std::vector<std::vector<Launch>> steps_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<kernels::BlockKernel>> PreparePacedAttention(
    kernels::Device& device, Pacer* pacer, KernelKind kind,
    const kernels::AttentionProblem& problem, const kernels::BlockSchedule& schedule,
    bool on_side_queue, const KeptBlocks* kept) {
  if (pacer == nullptr) return device.PrepareAttention(kind, problem, schedule);
  const SliceSize size = kernels::CutsStepsIntoParts(kind)
                             ? kWholeSteps
                             : SliceSizeFor(device.info(), problem, pacer->slice_flops());
  const SlicedSchedule slices = CutIntoSlices(schedule, problem.mask, size, kept);
  ASSIGN_OR_RETURN(auto kernel, device.PrepareAttention(kind, problem, slices.schedule));
  return std::make_unique<PacedKernel>(*pacer, std::move(kernel), slices, FlopsPerPair(problem),
                                       on_side_queue);
}

}  // namespace ringattn::internal
