// Where a resident context's tokens lie, and how queries meet them. Pure.
//
// The keys stay put. Each rank gathers all the queries, attends to its own keys, and returns each
// query's partial result to the rank that it came from. So no message grows with the context.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/block_attention.h"
#include "ringattn/plan/problem.h"
#include "ringattn/plan/sharding.h"
#include "ringattn/plan/valid_spec.h"

namespace ringattn::internal {

// Pages of tokens are dealt to the ranks in turn. However a context grows, no token moves, and no
// rank holds over a page more than another. A rank's rows are its tokens in order.
class Paging {
 public:
  Paging(int64_t max_tokens, int ranks);

  int ranks() const { return ranks_; }
  int64_t page() const { return page_; }

  int RankOf(int64_t token) const { return static_cast<int>(token / page_ % ranks_); }
  // How many of the first `tokens` are on `rank`.
  int64_t RowsOn(int rank, int64_t tokens) const;
  // Some of a rank's rows, cut where their positions jump.
  std::vector<kernels::KeySegment> Segments(int rank, RowRun rows) const;

 private:
  int ranks_;
  int64_t page_;
};

// A call's queries and results lie on the ranks in equal runs.
inline Layout QueryLayout(int ranks) { return {.mesh = {.ring_size = ranks}}; }

// Below, `spec` has one sequence, and its K and V are all that the context holds.
RowRun QueriesOn(const ValidSpec& spec, int ranks, int rank);

// A few queries cannot fill a device, so copies of them each take one run of the rank's keys. Copy
// s is segment s of the schedule, which has one step.
kernels::BlockSchedule SplitKeys(const ValidSpec& spec, const Paging& paging, int rank,
                                 int processors);

// Byte offsets in a ContextExecutor's two allocations.
struct ContextWorkspace {
  struct Partials {
    int64_t out = 0;  // fp32, as is the other.
    int64_t lse = 0;
  };

  // Alike on every rank.
  int64_t queries = 0;
  Partials of_ranks;  // For this rank's queries.
  int64_t inbox_bytes = 0;

  int64_t query_copies = 0;
  Partials of_splits;
  Partials merged;  // Over this rank's keys, for all queries.
  int64_t scratch_bytes = 0;
};

ContextWorkspace DescribeContextWorkspace(const ValidSpec& spec, const HeadFormat& format,
                                          int ranks, int64_t splits);

// An upper bound on what ContextExecutor::Create allocates on `rank`, with its inbox.
int64_t ContextExecutorBytes(const ValidSpec& spec, const Paging& paging, int rank,
                             DeviceKind device);

// The bytes that all ranks together send each other in one call, leaving out any padding of heads.
int64_t ContextExchangedBytes(const ValidSpec& spec, int ranks);

}  // namespace ringattn::internal
