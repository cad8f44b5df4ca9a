// How the hopper kernel's work is cut into tiles, and in what order its blocks take them. Pure.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/items.h"
#include "kernels/tiles.h"

namespace ringattn::kernels::hopper {

struct Grid {
  int tile_rows;  // For a whole cluster.
  int tile_keys;
  int clusters;  // That the GPU runs at once.
};

struct StepWork {
  ItemOrder order;
  std::vector<int64_t> tile_costs;  // In any unit of time.
};

struct WorkPlan {
  TileSchedule schedule;
  std::vector<StepWork> steps;
  int64_t most_keys = 0;  // Of one tile, in one step.
  bool deals = false;     // Whether items are dealt out in advance, and not claimed.
};

WorkPlan PlanWork(const AttentionProblem& problem, const BlockSchedule& schedule, const Grid& grid);

}  // namespace ringattn::kernels::hopper
