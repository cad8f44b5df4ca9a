// Predicts a job's time from its plan, and so chooses its strategy and its number of ranks. Pure.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ringattn/plan/sharding.h"
#include "ringattn/plan/valid_spec.h"

namespace ringattn::internal {

// Rates are one rank's, each second.
struct Hardware {
  int ranks_per_node = 1;
  double flops = 0;  // Of attention in 16 bits.
  double f32_flops = 0;
  double node_bytes = 0;  // Sent within a node.
  double network_bytes = 0;
  double latency_seconds = 0;  // Of an exchange with one peer that moves next to nothing.
};

// Passes of one attention, among arithmetic that needs no exchange.
struct Workload {
  const ValidSpec& spec;
  int passes = 1;
  double other_flops = 0;
};

// On the slowest rank. A ring step's transfer brings the next step's keys, beside its kernel.
// That of a chunk of heads brings the next chunk, and returns the results of the one before.
struct StepCost {
  std::string name;
  int64_t bytes = 0;
  double compute_seconds = 0;
  double transfer_seconds = 0;
  double seconds = 0;
};

struct Estimate {
  Layout layout;
  std::vector<StepCost> steps;  // Of one pass.
  double seconds = 0;           // Of the whole workload.
};

// Whether `hardware` has every rate that a job on `ranks` ranks needs. The functions below need so.
bool CanEstimate(const Hardware& hardware, DType dtype, int ranks);

// One for each distinct mesh that `strategy` allows on `ranks` ranks, with the choice first. That
// is the ring, unless another is clearly faster. Every layout has `shards`, if they are given.
std::vector<Estimate> EstimateStrategies(const Workload& work, const Hardware& hardware, int ranks,
                                         Strategy strategy,
                                         const std::shared_ptr<const Shards>& shards = nullptr);

// The powers of two below `most`, and `most`.
std::vector<int> RankCounts(int most);

// The fastest of RankCounts(most) whose ranks would be busy for most of their time.
int ChooseRanks(const Workload& work, const Hardware& hardware, int most, Strategy strategy);

}  // namespace ringattn::internal
