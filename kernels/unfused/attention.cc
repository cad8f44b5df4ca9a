#include "kernels/unfused/attention.h"

#include <algorithm>
#include <utility>

#include "kernels/cuda/launch_plan.h"
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/runtime.h"
#include "kernels/unfused/scratch.h"
#include "kernels/unfused/stages.h"

namespace ringattn::kernels::unfused {
namespace {

class UnfusedKernel final : public BlockKernel {
 public:
  UnfusedKernel(Device& device, cuda::LaunchPlan plan, const Scratch& scratch, Buffer memory)
      : device_(device), plan_(std::move(plan)), scratch_(scratch), memory_(std::move(memory)) {}

  absl::Status Run(int step, const Operands& operands) override {
    CarveMemory();
    const cuda::StepArguments arguments = plan_.Arguments(step, operands);
    const TileSchedule& schedule = plan_.schedule();
    for (int32_t i = schedule.step_starts[step]; i < schedule.step_starts[step + 1]; ++i) {
      const Tile& tile = schedule.tiles[i];
      for (int32_t head = 0; head < arguments.heads; head += scratch_.heads) {
        RETURN_IF_ERROR(RunTile(tile, {.step = arguments,
                                       .dtype = plan_.problem().dtype,
                                       .queries = tile.queries,
                                       .first_head = head,
                                       .heads = std::min(scratch_.heads, arguments.heads - head),
                                       .state = StateOf(arguments, tile, head),
                                       .has_state = tile.resume}));
      }
    }
    return absl::OkStatus();
  }

 private:
  void CarveMemory() {
    float* next = memory_.data<float>();
    const auto carve = [&](int64_t floats) {
      return PerHead{std::exchange(next, next + floats * scratch_.heads), floats};
    };
    q_ = carve(scratch_.q);
    k_ = carve(scratch_.k);
    v_ = carve(scratch_.v);
    scores_ = carve(scratch_.scores);
    passing_state_ = carve(scratch_.state);
  }

  PerHead StateOf(const cuda::StepArguments& arguments, const Tile& tile, int32_t head) const {
    if (tile.finish && !tile.resume) return passing_state_;
    return {arguments.states + (int64_t{tile.slot} * arguments.heads + head) * scratch_.state,
            scratch_.state};
  }

  absl::Status RunTile(const Tile& tile, Work work) {
    cudaStream_t stream = cuda::Activate(device_);
    RETURN_IF_CUDA_ERROR(WidenQueries(work, q_, stream));
    for (int32_t i = 0; i < tile.span_count; ++i) {
      const KeySegment& span = plan_.schedule().spans[tile.first_span + i];
      for (int32_t done = 0; done < span.length; done += scratch_.keys) {
        const KeySegment keys = {.row = span.row + done,
                                 .length = std::min(scratch_.keys, span.length - done),
                                 .position = span.position + done};
        RETURN_IF_CUDA_ERROR(WidenKeys(work, keys, k_, v_, stream));
        RETURN_IF_ERROR(Score(work, keys.length));
        RETURN_IF_CUDA_ERROR(Weigh(work, keys, scores_, stream));
        RETURN_IF_ERROR(Accumulate(work, keys.length));
        work.has_state = true;
      }
    }
    if (tile.finish) RETURN_IF_CUDA_ERROR(Finish(work, stream));
    return absl::OkStatus();
  }

  absl::Status Score(const Work& work, int32_t keys) {
    const cuda::Matmul product = {.batch = work.heads,
                                  .rows = work.queries.length,
                                  .columns = keys,
                                  .depth = work.step.head_size,
                                  .left = {q_.data, q_.stride},
                                  .right = {k_.data, k_.stride},
                                  .right_transposed = true,
                                  .out = {scores_.data, scores_.stride}};
    return cuda::Multiply(device_, product, /*workspace=*/{});
  }

  absl::Status Accumulate(const Work& work, int32_t keys) {
    const cuda::Matmul product = {.batch = work.heads,
                                  .rows = work.queries.length,
                                  .columns = work.step.v_head_size,
                                  .depth = keys,
                                  .left = {scores_.data, scores_.stride},
                                  .right = {v_.data, v_.stride},
                                  .out = {work.state.data, work.state.stride},
                                  .accumulate = work.has_state};
    return cuda::Multiply(device_, product, /*workspace=*/{});
  }

  Device& device_;
  const cuda::LaunchPlan plan_;
  const Scratch scratch_;
  const Buffer memory_;
  PerHead q_;
  PerHead k_;
  PerHead v_;
  PerHead scores_;
  PerHead passing_state_;  // For a tile that starts and finishes in one step.
};

}  // namespace

absl::StatusOr<std::unique_ptr<BlockKernel>> PrepareAttention(Device& device,
                                                              const AttentionProblem& problem,
                                                              const BlockSchedule& schedule) {
  const Scratch scratch = DescribeScratch(problem, schedule);
  ASSIGN_OR_RETURN(
      cuda::LaunchPlan plan,
      cuda::LaunchPlan::Create(device, problem, CutIntoTiles(schedule, problem.mask, kTileRows),
                               scratch.state));
  ASSIGN_OR_RETURN(Buffer memory, device.AllocateWorkspace(scratch.bytes()));
  return std::make_unique<UnfusedKernel>(device, std::move(plan), scratch, std::move(memory));
}

}  // namespace ringattn::kernels::unfused
