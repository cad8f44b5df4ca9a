// The one description of a job, from its request through admission and placement to its ranks.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "ringattn/internal/cluster.pb.h"
#include "ringattn/plan/sharding.h"
#include "ringattn/plan/valid_spec.h"

namespace ringattn::coordinator {

// How much of the model an Encode runs, and what it keeps on the way.
struct Extent {
  int layers = 0;         // 0: all.
  int copied_states = 0;  // Hidden states that are held for every token, beside the last.
  bool logprobs = false;  // Whether the language head follows the layers.
};

// The inputs of an Encode with a shared prefix. The job's spec and layout are then the prefix's.
struct Followers {
  std::vector<int64_t> lengths;
  int64_t position = 0;  // Of each one's first token. They see the prefix's tokens before it.
  // If the job's ranks hold the prefix already: how it lies there, and how many layers it has.
  std::optional<internal::Layout> found;
  int found_layers = 0;
  // Otherwise the ranks of the other prefixes, once for each, so that a new one can go elsewhere.
  std::multiset<int> taken_ranks;
};

struct Job {
  enum class Kind { kAttend, kEncode, kHoldContext, kAppendContext, kAttendContext };

  bool has_context() const { return kind != Kind::kAttend && kind != Kind::kEncode; }

  // Whether it needs its epoch's transport on so many ranks. If not, it outlives the epoch.
  bool UsesRing(int ranks) const {
    return ring_share > 0 ||
           (ranks > 1 && kind != Kind::kHoldContext && kind != Kind::kAppendContext);
  }

  // Exact: placement decides whether it runs in 8 bits. Its bias is all zeros, since the values go
  // straight to the ranks. For an Encode, it is that of the model's first kind of layer.
  internal::ValidSpec spec;
  v1::Execution execution;
  Kind kind = Kind::kAttend;
  std::vector<int> cp_group;  // If not empty, exactly these ranks.
  DType bias_dtype = DType::kF32;

  // For an Encode.
  std::shared_ptr<const internal::ServedModel> model;
  bool short_calls = false;  // A batch of those runs in one turn, and may overtake longer jobs.

  // For a context: its greatest length, and where an append begins.
  int64_t context_tokens = 0;
  int64_t position = 0;

  // For a benchmark: if above 0, the ring has this many ranks, and one rank plays `ring_rank`.
  int ring_share = 0;
  int ring_rank = 0;

  Extent extent;  // For an Encode, as is the next.
  std::optional<Followers> followers;
};

}  // namespace ringattn::coordinator
