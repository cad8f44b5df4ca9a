#include "kernels/hopper/work_plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "kernels/arithmetic.h"

namespace ringattn::kernels::hopper {
namespace {

constexpr Grid kGrid = {.tile_rows = 192, .tile_keys = 128, .clusters = 132};

AttentionProblem InEightBits(int heads) {
  return {.heads = heads, .head_size = 128, .v_head_size = 128, .quantized = true};
}

// Each sequence's keys start at a page.
BlockSchedule OneStep(const std::vector<int32_t>& lengths) {
  BlockSchedule schedule = {.steps = {{}}};
  int32_t row = 0;
  int32_t key_row = 0;
  for (const int32_t length : lengths) {
    const auto sequence = static_cast<int32_t>(schedule.queries.size());
    schedule.queries.push_back({.row = row, .length = length, .sequence = sequence});
    schedule.steps[0].push_back({sequence, {{.row = key_row, .length = length}}});
    row += length;
    key_row += static_cast<int32_t>(RoundUp(length, kPageKeys));
  }
  return schedule;
}

int64_t CountTiles(const WorkPlan& plan, int rows) {
  return std::ranges::count(plan.schedule.tiles, rows,
                            [](const Tile& tile) { return tile.queries.length; });
}

// 21 full tiles of 32 heads are 12 items more than five waves, so they would take six.
TEST(WorkPlan, LowTilesShortenANearlyEmptyLastWave) {
  const WorkPlan plan = PlanWork(InEightBits(32), OneStep({4096}), kGrid);
  EXPECT_EQ(CountTiles(plan, 192), 18);
  EXPECT_EQ(CountTiles(plan, 128), 5);
  const StepWork& work = plan.steps.at(0);
  EXPECT_LE(TimeOf(work.order, work.tile_costs, kGrid.clusters), 5.6 * work.tile_costs.front());
}

TEST(WorkPlan, TilesStayTallWhereLowOnesWouldNotHelp) {
  EXPECT_EQ(CountTiles(PlanWork(InEightBits(32), OneStep({3072}), kGrid), 192), 16);

  // Low tiles would be faster here if items were claimed, but they are dealt out.
  const WorkPlan dealt = PlanWork(InEightBits(32), OneStep({256, 256, 256, 256}), kGrid);
  EXPECT_TRUE(dealt.deals);
  EXPECT_EQ(CountTiles(dealt, 192), 4);

  AttentionProblem exact = InEightBits(32);
  exact.quantized = false;
  EXPECT_EQ(CountTiles(PlanWork(exact, OneStep({4096}), kGrid), 192), 21);

  AttentionProblem causal = InEightBits(32);
  causal.mask.right = 0;
  EXPECT_EQ(CountTiles(PlanWork(causal, OneStep({4096}), kGrid), 192), 21);

  BlockSchedule ring = OneStep({4096});
  ring.steps.push_back(ring.steps[0]);
  EXPECT_EQ(PlanWork(InEightBits(32), ring, kGrid).schedule.slots, 22);
}

TEST(WorkPlan, EveryQueryIsInOneTileWithAllItsKeys) {
  std::mt19937 random(7);
  int lowered = 0;
  for (int round = 0; round < 500; ++round) {
    std::vector<int32_t> lengths(1 + random() % 3);
    for (int32_t& length : lengths) length = static_cast<int32_t>(1 + random() % (64 << round % 7));
    const BlockSchedule schedule = OneStep(lengths);
    const int heads = static_cast<int>(1 + random() % 150);
    const WorkPlan plan = PlanWork(InEightBits(heads), schedule, kGrid);
    std::vector<int> visits(schedule.queries.back().row + lengths.back());
    for (const Tile& tile : plan.schedule.tiles) {
      const QuerySegment& queries = tile.queries;
      ASSERT_TRUE(tile.finish && !tile.resume);
      ASSERT_EQ(tile.span_count, 1);
      const KeySegment& keys = plan.schedule.spans[tile.first_span];
      ASSERT_EQ(keys.row, schedule.steps[0][queries.sequence].keys[0].row);
      ASSERT_EQ(keys.length, lengths[queries.sequence]);
      ASSERT_EQ(queries.row - queries.position, schedule.queries[queries.sequence].row);
      ASSERT_EQ(queries.index % 64, 0);  // So a query has the same neighbours in its warp.
      for (int32_t i = 0; i < queries.length; ++i) ++visits.at(queries.row + i);
    }
    ASSERT_THAT(visits, testing::Each(1));
    lowered += CountTiles(plan, 128) > 1 ? 1 : 0;
  }
  EXPECT_GT(lowered, 20);
}

}  // namespace
}  // namespace ringattn::kernels::hopper
