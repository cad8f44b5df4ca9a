// Attention jobs for tests, each drawn from a seed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "ringattn/plan/sharding.h"
#include "ringattn/spec.h"

namespace ringattn::test {

inline constexpr int kMaxRanks = 8;

enum class Values {
  kNormal,
  kOffsetK,  // Some channels have a large offset, which differs by sequence and drifts along one.
  kOffsetV,
  kCounted,  // Q is 0, and V is -1, 0 or 1. Even in 8 bits, one key too many or too few then shows.
};

struct Job {
  AttentionSpec spec;
  int ranks = 1;
  Strategy strategy = Strategy::kRing;
  bool strided = false;  // Every tensor has gaps between its rows.
  bool wants_lse = true;
  // If set, the keys are a resident context, and are split for so many processors.
  std::optional<int> context_processors;
  Values values = Values::kNormal;
  std::optional<Shards> shards;
  int head_chunks = 0;
  bool lent = false;       // Each pass gets a workspace of its own, full of NaN.
  bool late_mask = false;  // The block mask's values come with the tensors.
};

// Any mix of features and shapes, on up to kMaxRanks ranks.
Job RandomJob(uint64_t seed);

// The same features on one sequence, whose keys are a context that is often long.
Job RandomContextJob(uint64_t seed);

// The same in 8 bits, on values of every kind.
Job RandomSageJob(uint64_t seed);

// On index / 2 + 1 ranks, with large scores and a huge T5 bias that hides all far keys.
Job HiddenBucketsJob(uint64_t index);

// Either kind as a framework runs it: in chunks of heads, on lent memory, and mostly on uneven
// shards of its own.
Job RandomCallersJob(uint64_t seed);
Job RandomCallersSageJob(uint64_t seed);

// Either kind under a block mask, known or late, on 1 to 5 ranks, and in part as a framework runs
// it. Some rows see nothing, and heads have unequal work.
Job RandomMaskedJob(uint64_t seed);
Job RandomMaskedSageJob(uint64_t seed);

// Jobs with fewer queries or keys than ranks, under each strategy.
inline constexpr int kEmptyJobs = 18;
Job EmptyJob(uint64_t index);

std::string Describe(const Job& job);

}  // namespace ringattn::test
