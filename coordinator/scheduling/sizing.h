// How much work a job is, and how many ranks it is worth. Pure.
#pragma once

#include <cstdint>

#include "ringattn/plan/valid_spec.h"
#include "ringattn/types.h"

namespace ringattn::coordinator {

struct Work {
  double flops = 0;
  int64_t tokens = 0;  // That are worth spreading over ranks.
  int passes = 1;      // Of attention.
  // A batch of short calls. It runs in one step, and need not queue behind longer jobs.
  bool brief = false;
};

// Of one pass.
double AttentionFlops(const internal::ValidSpec& spec);

// From 1 to `live`: more would leave each rank too few tokens to fill its device.
int MostUsefulRanks(const Work& work, DeviceKind device, int live);

// How many of a job's `slices` to run before looking for cancellation and for other work.
int SlicesPerStep(const Work& work, DeviceKind device, int ranks, int slices);

// What one rank holds of a batch, when a request's `tokens` are spread over `ranks`.
int64_t BatchTokensPerRank(int64_t tokens, DeviceKind device, int ranks);

// The most that a batch shared by several calls holds. Calls of up to half as much share batches.
int64_t SharedBatchTokens(DeviceKind device);

}  // namespace ringattn::coordinator
