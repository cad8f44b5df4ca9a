#include "kernels/portable/attention.h"

#include <algorithm>

#include "kernels/cuda/launch_plan.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/span_lister.h"
#include "kernels/items.h"
#include "kernels/portable/variant.h"

namespace ringattn::kernels::portable {
namespace {

Variant ChooseVariant(const AttentionProblem& problem) {
  const int size = std::max(problem.head_size, problem.v_head_size);
  const bool adjusted = cuda::IsAdjusted(problem);
  if (size <= 32) return VariantOfSize<32>(problem.dtype, adjusted);
  if (size <= 64) return VariantOfSize<64>(problem.dtype, adjusted);
  if (size <= 128) return VariantOfSize<128>(problem.dtype, adjusted);
  return VariantOfSize<256>(problem.dtype, adjusted);
}

class PortableKernel final : public BlockKernel {
 public:
  PortableKernel(Device& device, const Variant& variant, cuda::LaunchPlan plan,
                 cuda::SpanLister lister)
      : device_(device), variant_(variant), plan_(std::move(plan)), lister_(std::move(lister)) {}

  absl::Status Run(int step, const Operands& operands) override {
    cuda::StepArguments arguments = plan_.Arguments(step, operands);
    const unsigned blocks = arguments.tile_count * arguments.heads;
    if (blocks == 0) return absl::OkStatus();
    RETURN_IF_ERROR(lister_.List(device_, step, arguments));
    lister_.Attach(arguments);
    void* parameters[] = {&arguments};
    return cuda::ToStatus(cudaLaunchKernel(variant_.kernel, blocks, kThreads, parameters,
                                           variant_.shared_bytes, cuda::Activate(device_)),
                          "launching the portable kernel");
  }

 private:
  Device& device_;
  const Variant variant_;
  const cuda::LaunchPlan plan_;
  const cuda::SpanLister lister_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<BlockKernel>> PrepareAttention(Device& device,
                                                              const AttentionProblem& problem,
                                                              const BlockSchedule& schedule) {
  const Variant variant = ChooseVariant(problem);
  RETURN_IF_CUDA_ERROR(cudaFuncSetAttribute(
      variant.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, variant.shared_bytes));
  TileSchedule tiles = problem.block_mask.size > 0
                           ? CutAtBlocks(schedule, problem, variant.tile_rows, kSparseTile)
                           : CutIntoTiles(schedule, problem.mask, variant.tile_rows);
  RETURN_IF_ERROR(CheckItemCount(std::ssize(tiles.tiles), problem.heads));
  ASSIGN_OR_RETURN(cuda::SpanLister lister, cuda::SpanLister::Create(device, problem, tiles));
  ASSIGN_OR_RETURN(
      cuda::LaunchPlan plan,
      cuda::LaunchPlan::Create(device, problem, std::move(tiles), variant.floats_per_state));
  return std::make_unique<PortableKernel>(device, variant, std::move(plan), std::move(lister));
}

}  // namespace ringattn::kernels::portable
