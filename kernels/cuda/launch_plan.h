// What the GPU attention kernels share: tiles, bias table and running state on the device.
#pragma once

#include <cstdint>

#include "kernels/cuda/step_arguments.h"
#include "kernels/device.h"
#include "kernels/tiles.h"

namespace ringattn::kernels::cuda {

class LaunchPlan {
 public:
  // `floats_per_state` is for one tile and one head.
  static absl::StatusOr<LaunchPlan> Create(Device& device, const AttentionProblem& problem,
                                           TileSchedule schedule, int64_t floats_per_state);

  const AttentionProblem& problem() const { return problem_; }
  const TileSchedule& schedule() const { return schedule_; }
  StepArguments Arguments(int step, const Operands& operands) const;

 private:
  AttentionProblem problem_;
  TileSchedule schedule_;
  Buffer tiles_, spans_, table_, states_;
};

}  // namespace ringattn::kernels::cuda
