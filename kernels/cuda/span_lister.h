// Turns a block mask into lists of the spans that it keeps. That happens on the device before each
// step, so the mask may change from pass to pass, and the host never waits for it.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/cuda/step_arguments.h"
#include "kernels/device.h"
#include "kernels/tiles.h"

namespace ringattn::kernels::cuda {

class SpanLister {
 public:
  // `schedule` is from CutAtBlocks, in tiles and spans of at most kSparseTile. Without a block mask
  // the lister does nothing.
  static absl::StatusOr<SpanLister> Create(Device& device, const AttentionProblem& problem,
                                           const TileSchedule& schedule);

  // Queues the work that writes a step's lists, over those of any other step.
  absl::Status List(Device& device, int step, const StepArguments& arguments) const;

  // Points `arguments` to the lists.
  void Attach(StepArguments& arguments) const;

 private:
  struct Step {
    int32_t first_tile;
    uint32_t entries;  // Of all its tiles' lists for one head, if every span is kept.
  };

  std::vector<Step> steps_;
  int32_t mask_heads_ = 1;  // How many heads have lists of their own.
  Buffer starts_;           // Of each tile's list, among those of its step and head.
  Buffer counts_, items_, spans_;
};

}  // namespace ringattn::kernels::cuda
