#include "kernels/hopper/launcher.h"

#include <cudaTypedefs.h>

#include <algorithm>

#include "absl/strings/str_format.h"
#include "kernels/cuda/launch_plan.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/span_lister.h"
#include "kernels/hopper/work_plan.h"

namespace ringattn::kernels::hopper {
namespace {

constexpr int64_t kElementBytes = 2;

// Sizes are in 16-bit elements, and strides in bytes.
struct Tensor {
  const void* data;
  int64_t rows;
  int64_t heads;
  int size;
  int64_t row_stride;
  int64_t head_stride;
};

Tensor TensorOf(ConstRows from, int64_t rows, int heads, int size) {
  return {from.data, rows, heads, size, from.stride * kElementBytes, size * kElementBytes};
}

// Describes a tensor to TMA, in boxes of one head, 64 columns and `box_rows` rows.
absl::Status Describe(CUtensorMap& map, const Tensor& tensor, int box_rows) {
  static const absl::StatusOr<void*> entry =
      cuda::DriverEntryPoint("cuTensorMapEncodeTiled", 12000);
  RETURN_IF_ERROR(entry.status());
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(tensor.size),
                              static_cast<cuuint64_t>(tensor.heads),
                              static_cast<cuuint64_t>(tensor.rows)};
  const cuuint64_t strides[] = {static_cast<cuuint64_t>(tensor.head_stride),
                                static_cast<cuuint64_t>(tensor.row_stride)};
  const cuuint32_t box[] = {64, 1, static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t every_element[] = {1, 1, 1};
  const CUresult result = reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(*entry)(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<void*>(tensor.data), sizes, strides, box,
      every_element, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "TMA cannot read a [%d, %d, %d] tensor at %p with rows %d bytes apart (driver error %d)",
      tensor.rows, tensor.heads, tensor.size, tensor.data, tensor.row_stride,
      static_cast<int>(result)));
}

class Launcher final : public BlockKernel {
 public:
  Launcher(Device& device, cuda::LaunchPlan plan, std::vector<StepWork> steps, bool deals,
           const Variant& variant, int cluster_size)
      : device_(device),
        plan_(std::move(plan)),
        steps_(std::move(steps)),
        deals_(deals),
        variant_(variant),
        cluster_size_(cluster_size),
        kernel_(variant.kernels[plan_.problem().dtype == DType::kBF16]
                               [cuda::IsAdjusted(plan_.problem())]) {
    for (const Tile& tile : plan_.schedule().tiles) {
      query_rows_ = std::max<int64_t>(query_rows_, tile.queries.row + tile.queries.length);
    }
  }

  absl::Status Prepare(int64_t most_keys) {
    RETURN_IF_CUDA_ERROR(cudaFuncSetAttribute(kernel_, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                              variant_.shared_bytes));
    if (most_keys > kLongestSum && !variant_.shape.quantized) {
      int32_t most_items = 0;
      for (const StepWork& step : steps_) most_items = std::max(most_items, step.order.size());
      const int64_t floats = int64_t{BlocksFor(most_items)} * variant_.shape.state_floats();
      ASSIGN_OR_RETURN(block_states_, device_.AllocateWorkspace(floats * SizeOf(DType::kF32)));
    }
    ASSIGN_OR_RETURN(lister_, cuda::SpanLister::Create(device_, plan_.problem(), plan_.schedule()));
    if (deals_) return absl::OkStatus();
    ASSIGN_OR_RETURN(claims_, device_.AllocateWorkspace(sizeof(unsigned)));
    return claims_.lent() ? absl::OkStatus() : ClearClaims();
  }

  absl::Status Run(int step, const Operands& operands) override {
    return RunPart(step, {0, steps_[step].order.size()}, operands);
  }

  std::vector<StepPart> Parts(int step, double share) const override {
    return CutIntoParts(steps_[step].order, steps_[step].tile_costs, clusters(), share);
  }

  absl::Status RunPart(int step, const StepPart& part, const Operands& operands) override {
    if (step == 0 && part.begin == 0 && claims_.lent()) RETURN_IF_ERROR(ClearClaims());
    if (part.begin == part.end) return absl::OkStatus();
    Arguments arguments{.step = plan_.Arguments(step, operands),
                        .order = steps_[step].order,
                        .first_item = part.begin,
                        .end_item = part.end,
                        .claims = claims_.data<unsigned>(),
                        .block_states = block_states_.data<float>(),
                        .kv_heads = plan_.problem().kv_heads()};
    if (part.begin == 0) RETURN_IF_ERROR(lister_.List(device_, step, arguments.step));
    lister_.Attach(arguments.step);
    cuda::MakeCurrent(device_);
    RETURN_IF_ERROR(DescribeOperands(operands, arguments));

    // In a ring, an early start would take the processors that the next transfer is waiting for.
    const cuda::KernelLaunch launch = {.kernel = kernel_,
                                       .grid = dim3(BlocksFor(part.end - part.begin)),
                                       .threads = 128 * (variant_.shape.consumers + 1),
                                       .shared_bytes = variant_.shared_bytes,
                                       .cluster_size = cluster_size_,
                                       .starts_early = deals_};
    return cuda::Launch(device_, launch, arguments, "launching the hopper kernel");
  }

 private:
  struct Tensors {
    Tensor q, k, v;
  };

  int clusters() const { return device_.info().processors / cluster_size_; }
  int BlocksFor(int items) const { return std::min(items, clusters()) * cluster_size_; }

  // Each launch leaves it at 0 again.
  absl::Status ClearClaims() { return device_.Fill(claims_.data(), 0, claims_.size()); }

  Tensors TensorsOf(const Operands& operands) const {
    const AttentionProblem& problem = plan_.problem();
    const int kv_heads = problem.kv_heads();
    if (!problem.quantized) {
      return {TensorOf(operands.q, query_rows_, problem.heads, problem.head_size),
              TensorOf(operands.k, operands.key_rows, kv_heads, problem.head_size),
              TensorOf(operands.v, operands.key_rows, kv_heads, problem.v_head_size)};
    }
    const PageFormat format(problem.head_size, problem.v_head_size);
    const int pairs = format.k_size / 2;
    const std::byte* first = operands.quantized.pages;
    const int64_t pages = operands.key_rows / kPageKeys * kv_heads;
    return {TensorOf({operands.quantized.q, int64_t{problem.heads} * pairs}, query_rows_,
                     problem.heads, pairs),
            {first, kPageKeys, pages, pairs, format.k_size, format.bytes()},
            {pages > 0 ? first + format.v_offset() : nullptr, format.v_size, pages, kPageKeys / 2,
             kPageKeys, format.bytes()}};
  }

  absl::Status DescribeOperands(const Operands& operands, Arguments& arguments) const {
    const TileShape& shape = variant_.shape;
    Tensors tensors = TensorsOf(operands);
    // A map cannot be empty. Without keys, only boxes outside the tensor are loaded.
    if (operands.key_rows == 0) tensors.k = tensors.v = tensors.q;
    RETURN_IF_ERROR(Describe(arguments.q, tensors.q, shape.rows()));
    RETURN_IF_ERROR(Describe(arguments.k, tensors.k, shape.keys / cluster_size_));
    RETURN_IF_ERROR(Describe(arguments.v, tensors.v, shape.v_rows() / cluster_size_));
    const AttentionProblem& problem = plan_.problem();
    if (!shape.stages_output() || problem.f32_out) return absl::OkStatus();
    const ConstRows out = {operands.out.data, operands.out.stride};
    return Describe(arguments.out, TensorOf(out, query_rows_, problem.heads, problem.v_head_size),
                    16);
  }

  Device& device_;
  const cuda::LaunchPlan plan_;
  const std::vector<StepWork> steps_;
  const bool deals_;
  const Variant variant_;
  const int cluster_size_;
  const void* const kernel_;
  int64_t query_rows_ = 0;
  Buffer claims_, block_states_;
  cuda::SpanLister lister_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<BlockKernel>> PrepareLauncher(Device& device,
                                                             const AttentionProblem& problem,
                                                             const BlockSchedule& schedule,
                                                             const Variant& variant,
                                                             int cluster_size) {
  WorkPlan work = PlanWork(problem, schedule,
                           {.tile_rows = variant.shape.rows() * cluster_size,
                            .tile_keys = variant.shape.keys,
                            .clusters = device.info().processors / cluster_size});
  RETURN_IF_ERROR(CheckItemCount(std::ssize(work.schedule.tiles), problem.heads));
  ASSIGN_OR_RETURN(cuda::LaunchPlan plan,
                   cuda::LaunchPlan::Create(device, problem, std::move(work.schedule),
                                            int64_t{variant.shape.state_floats()} * cluster_size));
  auto launcher = std::make_unique<Launcher>(device, std::move(plan), std::move(work.steps),
                                             work.deals, variant, cluster_size);
  RETURN_IF_ERROR(launcher->Prepare(work.most_keys));
  return launcher;
}

}  // namespace ringattn::kernels::hopper
