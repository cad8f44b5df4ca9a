// How much arithmetic a job is, and the sizes of batches and turns that follow from it. Pure.
#pragma once

#include <cstdint>
#include <span>

#include "coordinator/requests/job.h"
#include "coordinator/scheduling/epoch.h"

namespace ringattn::coordinator {

struct Cost {
  double flops = 0;
  int64_t tokens = 0;  // That gain from being spread over ranks.
  int passes = 1;      // Of attention.
};

Cost CostOf(const Job& job);

// Of the model over sequences of these lengths, each after a `prefix` of so many tokens.
double EncodeFlops(const internal::ServedModel& model, std::span<const int64_t> lengths,
                   const Extent& extent = {}, int64_t prefix = 0);

// Of computing a prefix for such a pass.
double PrefixFlops(const internal::ServedModel& model, int64_t tokens, const Extent& extent);

// The share of the model's layers that a pass runs.
double DepthOf(const internal::ServedModel& model, const Extent& extent);

// How long a rank takes to stream the weights of a pass through all layers. 0 if it holds them all.
double CopySeconds(const v1::Rank& rank);

// Of one pass.
double AttentionFlops(const internal::ValidSpec& spec);

// From 1 to `live`: more would leave each rank too few tokens to fill its device.
int MostUsefulRanks(const Cost& cost, DeviceKind device, int live);

// How much arithmetic a rank does for `job` before it lets other work through.
double SliceFlops(const Job& job, const Epoch& epoch);

// How many of a job's `layers` to run in one turn, after which its progress is told.
int LayersPerTurn(const Cost& cost, DeviceKind device, int ranks, int layers);

// What one rank holds of a batch, when a request's `tokens` are spread over `ranks`.
int64_t BatchTokensPerRank(int64_t tokens, DeviceKind device, int ranks);

// The most that a batch shared by several calls holds. Calls of up to half as much share batches.
int64_t SharedBatchTokens(DeviceKind device);

}  // namespace ringattn::coordinator
