// Where a context's tokens lie, and how its keys are split.
#include "ringattn/plan/context_plan.h"

#include <algorithm>
#include <numeric>

#include "tests/support/status_matchers.h"

namespace ringattn::internal {
namespace {

constexpr int64_t kMillion = 1 << 20;
constexpr int kProcessors = 132;  // Of an H100.

absl::StatusOr<ValidSpec> Queries(int64_t queries, int64_t tokens,
                                  std::optional<Window> window = {}) {
  return ValidSpec::From({.heads = 8,
                          .head_size = 128,
                          .lengths = {queries},
                          .kv_lengths = {tokens},
                          .window = window});
}

TEST(Paging, KeepsRanksWithinAPageAndGivesEachTokenOneRow) {
  for (const int ranks : {1, 2, 3, 8}) {
    for (const int64_t max_tokens : {1, 50, 1000, 30000}) {
      const Paging paging(max_tokens, ranks);
      std::vector<int64_t> rows(ranks);
      for (int64_t token = 0; token < max_tokens; ++token) {
        const int rank = paging.RankOf(token);
        ASSERT_EQ(paging.RowsOn(rank, token), rows[rank]);
        ASSERT_EQ(paging.Segments(rank, {rows[rank]++, 1})[0].position, token);
        ASSERT_LE(std::ranges::max(rows) - std::ranges::min(rows),
                  std::max<int64_t>(max_tokens / ranks / 32, 1));
      }
    }
  }
}

TEST(SplitKeys, GivesEveryProcessorEqualWorkForAShortQuery) {
  ASSERT_OK_AND_ASSIGN(const ValidSpec spec, Queries(128, kMillion));
  for (const int ranks : {1, 8}) {
    const kernels::BlockSchedule schedule =
        SplitKeys(spec, PlanContext(spec, {kMillion, ranks}, 0), kProcessors);
    const int64_t splits = std::ssize(schedule.steps[0]);
    EXPECT_EQ(splits * spec->heads % kProcessors, 0);
    int64_t row = 0;
    for (const kernels::Block& block : schedule.steps[0]) {
      const int64_t first = row;
      for (const kernels::KeySegment& keys : block.keys) {
        EXPECT_EQ(keys.row, row);
        row += keys.length;
      }
      EXPECT_LE(row - first, kMillion / ranks / splits + 1);
    }
    EXPECT_EQ(row, kMillion / ranks);
  }
}

TEST(SplitKeys, SplitsOnlyWhatAWindowShowsAndNothingForALongQuery) {
  ASSERT_OK_AND_ASSIGN(const ValidSpec windowed, Queries(128, kMillion, Window{8192, 0}));
  const kernels::BlockSchedule schedule =
      SplitKeys(windowed, PlanContext(windowed, {kMillion, 1}, 0), kProcessors);
  EXPECT_EQ(schedule.steps[0].size(), 16);
  EXPECT_EQ(schedule.steps[0][0].keys[0].position, kMillion - 128 - 8192);

  ASSERT_OK_AND_ASSIGN(const ValidSpec chunk, Queries(16384, kMillion));
  EXPECT_EQ(SplitKeys(chunk, PlanContext(chunk, {kMillion, 1}, 0), kProcessors).queries.size(), 1);
}

absl::StatusOr<ValidSpec> Causal(std::vector<int64_t> lengths, std::optional<Window> window = {}) {
  return ValidSpec::From({.heads = 16,
                          .head_size = 128,
                          .lengths = std::move(lengths),
                          .causal = true,
                          .window = window});
}

// Adds the positions that each query sees in `schedule`. Copies of a query count as one.
void AddSeen(const kernels::BlockSchedule& schedule, kernels::Mask mask,
             std::vector<std::vector<int64_t>>& seen) {
  for (const kernels::Block& block : schedule.steps[0]) {
    const kernels::QuerySegment& queries = schedule.queries[block.queries];
    for (int i = 0; i < queries.length; ++i) {
      for (const kernels::KeySegment& keys : block.keys) {
        for (int key = keys.position; key < keys.position + keys.length; ++key) {
          const int offset = key - queries.position - i;
          if (offset < -mask.left || offset > mask.right) continue;
          seen[(queries.row + i) % seen.size()].push_back(key);
        }
      }
    }
  }
}

void ExpectEachKeyOnce(const ValidSpec& spec, int64_t tokens, int64_t position, int ranks) {
  const std::vector<int64_t>& lengths = spec->lengths;
  const Layout layout = {.mesh = {.ring_size = ranks}, .order = TokenOrder::kZigzag};
  std::vector<std::vector<int64_t>> seen(std::reduce(lengths.begin(), lengths.end()));
  for (int rank = 0; rank < ranks; ++rank) {
    const auto kept = KeptKeys(ShardOf({&tokens, 1}, layout, rank), tokens, spec.mask());
    const ContextPlan plan = PlanFollowers(spec, position, kept, ranks, rank);
    AddSeen(SplitKeys(spec, plan, kProcessors), spec.mask(), seen);
    AddSeen(plan.brought.value_or(kernels::BlockSchedule{.steps = {{}}}), spec.mask(), seen);
  }
  auto got = seen.begin();
  for (int rank = 0; rank < ranks; ++rank) {
    for (const TokenRange& range : ShardOf(lengths, FollowerLayout(lengths, ranks), rank)) {
      for (int64_t i = 0; i < range.length; ++i, ++got) {
        const int64_t own = position + range.position + i;
        std::vector<int64_t> want(std::min<int64_t>(own, spec.mask().left) + 1);
        std::iota(want.begin(), want.end(), own + 1 - std::ssize(want));
        std::ranges::sort(*got);
        ASSERT_EQ(*got, want) << "at position " << own << " on " << ranks << " ranks";
      }
    }
  }
}

TEST(PlanFollowers, ShowsEachQueryEachVisibleKeyOnce) {
  for (const std::optional<Window> window : {std::optional<Window>(), {{40, 0}}, {{1150, 0}}}) {
    for (const std::vector<int64_t>& lengths : {std::vector<int64_t>{1}, {30, 1, 25}, {2, 770}}) {
      ASSERT_OK_AND_ASSIGN(const ValidSpec spec, Causal(lengths, window));
      const int64_t tokens = lengths.back() < 100 ? 1100 : 50;  // The first is split.
      for (const int ranks : {1, 3}) {
        ExpectEachKeyOnce(spec, tokens, tokens - 1, ranks);
        if (lengths.back() >= 100) continue;
        ExpectEachKeyOnce(spec, tokens, tokens, ranks);
        ExpectEachKeyOnce(spec, 1, 0, ranks);
      }
    }
  }
}

TEST(PlanFollowers, FillsTilesWithShortInputsAndKeepsOnlyAWindow) {
  const std::vector<TokenRange> shard = {{.length = 32768}};
  ASSERT_OK_AND_ASSIGN(const ValidSpec spec, Causal(std::vector<int64_t>(32, 64)));
  EXPECT_EQ(PlanFollowers(spec, 32768, shard, 1, 0).segments.size(), 1);
  EXPECT_EQ(CountRows(KeptKeys(shard, 32768, {.left = 511, .right = 0})), 512);
}

}  // namespace
}  // namespace ringattn::internal
