#include "kernels/hopper/launcher.h"

#include <cudaTypedefs.h>

#include <algorithm>

#include "absl/strings/str_format.h"
#include "kernels/cuda/launch_plan.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/span_lister.h"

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

// A page is loaded whole. The keys that this adds were left out because the mask hides them.
void StartAtPages(std::vector<KeySegment>& spans) {
  for (KeySegment& span : spans) {
    const int32_t added = span.row % kPageKeys;
    span = {span.row - added, span.length + added, span.position - added};
  }
}

TileSchedule CutFor(const AttentionProblem& problem, const BlockSchedule& schedule, int tile_rows) {
  if (problem.block_mask.size > 0) return CutAtBlocks(schedule, problem, tile_rows, kSparseTile);
  TileSchedule tiles = CutIntoTiles(schedule, problem.mask, tile_rows);
  // In 8 bits, each tile of keys has its own sum already.
  problem.quantized ? StartAtPages(tiles.spans) : CutLongSpans(tiles);
  return tiles;
}

class Launcher final : public BlockKernel {
 public:
  Launcher(Device& device, cuda::LaunchPlan plan, const Variant& variant, int cluster_size)
      : device_(device),
        plan_(std::move(plan)),
        variant_(variant),
        cluster_size_(cluster_size),
        kernel_(variant.kernels[plan_.problem().dtype == DType::kBF16]
                               [cuda::IsAdjusted(plan_.problem())]) {
    for (const Tile& tile : plan_.schedule().tiles) {
      query_rows_ = std::max<int64_t>(query_rows_, tile.queries.row + tile.queries.length);
      most_keys_ = std::max(most_keys_, KeysOf(tile));
    }
    deals_ = ShouldDeal();
    for (int step = 0; step < steps(); ++step) orders_.push_back(OrderOf(step));
  }

  absl::Status Prepare() {
    RETURN_IF_CUDA_ERROR(cudaFuncSetAttribute(kernel_, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                              variant_.shared_bytes));
    if (most_keys_ > kLongestSum && !variant_.shape.quantized) {
      int32_t most_items = 0;
      for (const ItemOrder& order : orders_) most_items = std::max(most_items, order.size());
      const int64_t floats = int64_t{BlocksFor(most_items)} * variant_.shape.state_floats();
      ASSIGN_OR_RETURN(block_states_, device_.AllocateWorkspace(floats * SizeOf(DType::kF32)));
    }
    ASSIGN_OR_RETURN(lister_, cuda::SpanLister::Create(device_, plan_.problem(), plan_.schedule()));
    if (deals_) return absl::OkStatus();
    ASSIGN_OR_RETURN(claims_, device_.AllocateWorkspace(sizeof(unsigned)));
    return claims_.lent() ? absl::OkStatus() : ClearClaims();
  }

  absl::Status Run(int step, const Operands& operands) override {
    return RunPart(step, {0, orders_[step].size()}, operands);
  }

  std::vector<StepPart> Parts(int step, double share) const override {
    std::vector<int64_t> costs;
    // Under a block mask, the host does not know which item has which place.
    for (const Tile& tile : TilesOf(step)) costs.push_back(sparse() ? 1 : KeyTilesOf(tile) + 1);
    return CutIntoParts(orders_[step], costs, clusters(), share);
  }

  absl::Status RunPart(int step, const StepPart& part, const Operands& operands) override {
    if (step == 0 && part.begin == 0 && claims_.lent()) RETURN_IF_ERROR(ClearClaims());
    if (part.begin == part.end) return absl::OkStatus();
    Arguments arguments{.step = plan_.Arguments(step, operands),
                        .order = orders_[step],
                        .first_item = part.begin,
                        .end_item = part.end,
                        .claims = claims_.data<unsigned>(),
                        .block_states = block_states_.data<float>(),
                        .kv_heads = plan_.problem().kv_heads()};
    if (part.begin == 0) RETURN_IF_ERROR(lister_.List(device_, step, arguments.step));
    lister_.Attach(arguments.step);
    cudaStream_t stream = cuda::Activate(device_);
    RETURN_IF_ERROR(DescribeOperands(operands, arguments));

    cudaLaunchAttribute attributes[] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                        {.id = cudaLaunchAttributeClusterDimension}};
    // In a ring, an early start would take the processors that the next transfer is waiting for.
    attributes[0].val.programmaticStreamSerializationAllowed = deals_ ? 1 : 0;
    attributes[1].val.clusterDim = {static_cast<unsigned>(cluster_size_), 1, 1};
    const cudaLaunchConfig_t config{.gridDim = dim3(BlocksFor(part.end - part.begin)),
                                    .blockDim = dim3(128 * (variant_.shape.consumers + 1)),
                                    .dynamicSmemBytes = static_cast<size_t>(variant_.shared_bytes),
                                    .stream = stream,
                                    .attrs = attributes,
                                    .numAttrs = 2};
    void* parameters[] = {&arguments};
    return cuda::ToStatus(cudaLaunchKernelExC(&config, kernel_, parameters),
                          "launching the hopper kernel");
  }

 private:
  struct Tensors {
    Tensor q, k, v;
  };

  int steps() const { return static_cast<int>(plan_.schedule().step_starts.size()) - 1; }
  int clusters() const { return device_.info().processors / cluster_size_; }
  int BlocksFor(int items) const { return std::min(items, clusters()) * cluster_size_; }

  std::span<const Tile> TilesOf(int step) const {
    const TileSchedule& schedule = plan_.schedule();
    return {schedule.tiles.begin() + schedule.step_starts[step],
            schedule.tiles.begin() + schedule.step_starts[step + 1]};
  }

  bool sparse() const { return variant_.shape.sparse; }

  // As the dispatcher counts them, if a block mask keeps them all.
  int64_t KeysOf(const Tile& tile) const {
    return sparse() ? int64_t{tile.span_count} * kSparseTile
                    : CountKeys(tile, plan_.schedule().spans);
  }
  int64_t KeyTilesOf(const Tile& tile) const { return CeilDiv(KeysOf(tile), variant_.shape.keys); }

  // Each launch leaves it at 0 again.
  absl::Status ClearClaims() { return device_.Fill(claims_.data(), 0, claims_.size()); }

  // Claiming costs a trip to memory, which shows in a short launch. But only claims can make up for
  // the processors that a ring's transfers hold, or for what a block mask hides.
  bool ShouldDeal() const {
    constexpr int64_t kMostKeysOfABlock = 8192;
    const int64_t turns = CeilDiv(std::ssize(TilesOf(0)) * plan_.problem().heads, clusters());
    return !sparse() && steps() == 1 &&
           turns * RoundUp(most_keys_, variant_.shape.keys) <= kMostKeysOfABlock;
  }

  // Odd steps go backwards, since the step before left its last queries and state in the cache.
  ItemOrder OrderOf(int step) const {
    return {.tiles = static_cast<int32_t>(TilesOf(step).size()),
            .heads = plan_.problem().heads,
            .heads_per_section = HeadsPerSection(TilesOf(step)),
            .backwards = step % 2 == 1};
  }

  // With equal tiles, one head at a time is kindest to the cache. Where they differ, several heads
  // together leave enough short ones to fill the end of the launch.
  int HeadsPerSection(std::span<const Tile> tiles) const {
    constexpr int64_t kCacheBytes = 16 << 20;
    const AttentionProblem& problem = plan_.problem();
    if (tiles.empty() || KeyTilesOf(tiles.front()) == KeyTilesOf(tiles.back())) return 1;
    if (deals_) return problem.heads;
    int64_t key_rows = 1;
    for (const KeySegment& span : plan_.schedule().spans) {
      key_rows = std::max<int64_t>(key_rows, span.row + span.length);
    }
    const int64_t head_bytes = key_rows * (problem.head_size + problem.v_head_size) *
                               (problem.quantized ? 1 : kElementBytes);
    const int64_t kv_heads = std::max<int64_t>(kCacheBytes / head_bytes, 1);
    return static_cast<int>(std::min<int64_t>(kv_heads * problem.heads_per_kv_head, problem.heads));
  }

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
  const Variant variant_;
  const int cluster_size_;
  const void* const kernel_;
  int64_t query_rows_ = 0;
  int64_t most_keys_ = 0;  // Of one tile, in one step.
  bool deals_ = false;
  std::vector<ItemOrder> orders_;  // By step.
  Buffer claims_, block_states_;
  cuda::SpanLister lister_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<BlockKernel>> PrepareLauncher(Device& device,
                                                             const AttentionProblem& problem,
                                                             const BlockSchedule& schedule,
                                                             const Variant& variant,
                                                             int cluster_size) {
  TileSchedule tiles = CutFor(problem, schedule, variant.shape.rows() * cluster_size);
  ASSIGN_OR_RETURN(cuda::LaunchPlan plan,
                   cuda::LaunchPlan::Create(device, problem, std::move(tiles),
                                            int64_t{variant.shape.state_floats()} * cluster_size));
  auto launcher = std::make_unique<Launcher>(device, std::move(plan), variant, cluster_size);
  RETURN_IF_ERROR(launcher->Prepare());
  return launcher;
}

}  // namespace ringattn::kernels::hopper
