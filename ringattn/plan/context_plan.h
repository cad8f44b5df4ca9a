// Where a resident context's or a shared prefix's tokens lie, and how queries meet them. Pure.
//
// The keys stay put. Each rank gathers all the queries, attends to its own keys, and returns each
// query's partial result to the rank that it came from. So no message grows with the context.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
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

// Here and in PlanContext, `spec` has one sequence, and its K and V are all that the context holds.
RowRun QueriesOn(const ValidSpec& spec, int ranks, int rank);

// One rank's part of a call. Rows of queries are those of all the ranks' end to end.
struct ContextPlan {
  int rank = 0;
  std::vector<RowRun> queries;                  // Of each rank.
  std::vector<kernels::QuerySegment> segments;  // All of them, as the resident keys see them.
  std::vector<kernels::KeySegment> keys;        // The rank's resident ones that a query may see.
  // If the queries bring keys of their own: one step, over those that this rank has brought.
  std::optional<kernels::BlockSchedule> brought;

  int ranks() const { return static_cast<int>(queries.size()); }
  int64_t query_rows() const { return queries.back().end(); }
};

ContextPlan PlanContext(const ValidSpec& spec, const Paging& paging, int rank);

// How sequences that follow a prefix lie on its ranks.
Layout FollowerLayout(std::span<const int64_t> lengths, int ranks);

// The last rows of a rank's `shard` of a prefix: those that can be seen under `mask` from the last
// of its `tokens` on. They are numbered from 0 again.
std::vector<TokenRange> KeptKeys(std::span<const TokenRange> shard, int64_t tokens,
                                 kernels::Mask mask);

// `spec` is the followers' causal attention among themselves. Each begins at `position`, and also
// sees the prefix's keys before that, of which the rank has `kept`.
ContextPlan PlanFollowers(const ValidSpec& spec, int64_t position, std::span<const TokenRange> kept,
                          int ranks, int rank);

// A few queries cannot fill a device, so copies of them each take one run of the rank's resident
// keys. The schedule has the plan's segments for one copy after another, and one step.
kernels::BlockSchedule SplitKeys(const ValidSpec& spec, const ContextPlan& plan, int processors);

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
  int64_t brought_k = 0;
  int64_t brought_v = 0;
  Partials of_splits;  // And then of the brought keys.
  Partials merged;     // Over this rank's keys, for all queries.
  int64_t scratch_bytes = 0;
};

ContextWorkspace DescribeContextWorkspace(const ValidSpec& spec, const HeadFormat& format,
                                          const ContextPlan& plan, int64_t splits);

// An upper bound on what ContextExecutor::Create allocates, with its inbox.
int64_t ContextExecutorBytes(const ValidSpec& spec, const ContextPlan& plan, DeviceKind device);

// For all the heads, with an output that can be merged.
kernels::AttentionProblem MakePartialProblem(const ValidSpec& spec, const HeadFormat& format);

// The bytes that all ranks together send each other in one call, leaving out any padding of heads.
int64_t ContextExchangedBytes(const ValidSpec& spec, int ranks);

}  // namespace ringattn::internal
