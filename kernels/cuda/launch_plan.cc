#include "kernels/cuda/launch_plan.h"

#include "base/status_macros.h"

namespace ringattn::kernels::cuda {

absl::StatusOr<LaunchPlan> LaunchPlan::Create(Device& device, const AttentionProblem& problem,
                                              TileSchedule schedule, int64_t floats_per_state) {
  LaunchPlan plan;
  ASSIGN_OR_RETURN(plan.tiles_, device.AllocateFrom<Tile>(schedule.tiles));
  ASSIGN_OR_RETURN(plan.spans_, device.AllocateFrom<KeySegment>(schedule.spans));
  ASSIGN_OR_RETURN(plan.table_, device.AllocateFrom<float>(problem.bias.table));
  ASSIGN_OR_RETURN(plan.states_, device.AllocateWorkspace(floats_per_state * schedule.slots *
                                                          problem.heads * SizeOf(DType::kF32)));
  plan.problem_ = problem;
  plan.schedule_ = std::move(schedule);
  return plan;
}

StepArguments LaunchPlan::Arguments(int step, const Operands& operands) const {
  const Bias& bias = problem_.bias;
  const int32_t first = schedule_.step_starts[step];
  return {.tiles = tiles_.data<Tile>() + first,
          .tile_count = schedule_.step_starts[step + 1] - first,
          .spans = spans_.data<KeySegment>(),
          .states = states_.data<float>(),
          .heads = problem_.heads,
          .first_head = problem_.first_head,
          .heads_per_kv_head = problem_.heads_per_kv_head,
          .head_size = problem_.head_size,
          .v_head_size = problem_.v_head_size,
          .out_dtype = problem_.out_dtype(),
          .scoring = {.scale = problem_.scale,
                      .softcap = problem_.softcap,
                      .mask = problem_.mask,
                      .bias = bias.kind,
                      .table = bias.kind == BiasKind::kDense ? operands.dense_bias : table_.data(),
                      .radius = bias.radius,
                      .dense_dtype = bias.dense_dtype,
                      .dense_queries = bias.dense_queries,
                      .dense_keys = bias.dense_keys},
          .operands = operands,
          .block_mask = problem_.block_mask};
}

}  // namespace ringattn::kernels::cuda
