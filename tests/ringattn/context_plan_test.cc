// Where a context's tokens lie, and how its keys are split.
#include "ringattn/plan/context_plan.h"

#include <algorithm>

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
    const kernels::BlockSchedule schedule = SplitKeys(spec, {kMillion, ranks}, 0, kProcessors);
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
  const kernels::BlockSchedule schedule = SplitKeys(windowed, {kMillion, 1}, 0, kProcessors);
  EXPECT_EQ(schedule.steps[0].size(), 16);
  EXPECT_EQ(schedule.steps[0][0].keys[0].position, kMillion - 128 - 8192);

  ASSERT_OK_AND_ASSIGN(const ValidSpec chunk, Queries(16384, kMillion));
  EXPECT_EQ(SplitKeys(chunk, {kMillion, 1}, 0, kProcessors).queries.size(), 1);
}

}  // namespace
}  // namespace ringattn::internal
