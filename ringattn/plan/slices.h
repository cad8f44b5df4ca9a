// Cuts the steps of a block schedule into slices of their queries. Pure.
//
// To a kernel each slice is a step. It still sees every query tile once in each step of the ring,
// so slicing needs no more memory and changes no bit of the result.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/block_attention.h"
#include "kernels/capabilities.h"

namespace ringattn::internal {

class KeptBlocks;

struct SliceSize {
  double pairs = 0;          // Of a query and a key, above 0.
  int64_t least_rows = 1;    // Fewer queries would leave too much of the device idle.
  int64_t row_multiple = 1;  // Of any kernel's tile.
};

// For a kernel that cuts its steps more finely itself.
inline constexpr SliceSize kWholeSteps = {.pairs = 1, .least_rows = INT32_MAX};

// For slices of about `flops`, or as few more as keep the device busy.
SliceSize SliceSizeFor(const kernels::DeviceInfo& device, const kernels::AttentionProblem& problem,
                       double flops);

double FlopsPerPair(const kernels::AttentionProblem& problem);

struct SlicedSchedule {
  kernels::BlockSchedule schedule;  // With a step for each slice.
  std::vector<double> pairs;        // Of each slice.
  std::vector<int> step_starts;     // Step s is the slices from step_starts[s] up to the next's.
};

// With `kept`, only the blocks that it keeps count as work.
SlicedSchedule CutIntoSlices(const kernels::BlockSchedule& schedule, const kernels::Mask& mask,
                             const SliceSize& size, const KeptBlocks* kept = nullptr);

}  // namespace ringattn::internal
