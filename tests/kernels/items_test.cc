#include "kernels/items.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "kernels/tiles.h"

namespace ringattn::kernels {
namespace {

constexpr int kProcessors = 66;

// With each item going to the first processor that is free.
int64_t TimeOf(const ItemOrder& order, const std::vector<int64_t>& costs, const StepPart& part) {
  std::vector<int64_t> busy(kProcessors);
  for (int32_t item = part.begin; item < part.end; ++item) {
    *std::ranges::min_element(busy) += costs[order.At(item).tile];
  }
  return std::ranges::max(busy);
}

TEST(Items, MoreThanALaunchCanNumberAreRefused) {
  EXPECT_TRUE(CheckItemCount(INT32_MAX, 1).ok());
  EXPECT_TRUE(absl::IsResourceExhausted(CheckItemCount(1 << 17, 1 << 14)));
  EXPECT_TRUE(absl::IsResourceExhausted(CheckItemCount(1 << 18, 1 << 14)));  // 0 in 32 bits.
}

TEST(Items, AnOrderHasEveryHeadOfEveryTileOnce) {
  for (const int32_t section : {1, 3, 7}) {
    for (const bool backwards : {false, true}) {
      const ItemOrder order = {5, 7, section, backwards};
      std::set<int> seen;
      for (int32_t i = 0; i < order.size(); ++i)
        seen.insert(order.At(i).head * 5 + order.At(i).tile);
      EXPECT_EQ(seen.size(), 35);
      EXPECT_EQ(*seen.begin(), 0);
      EXPECT_EQ(*seen.rbegin(), 34);
      EXPECT_EQ(order.At(0).head, backwards ? 6 : 0);
    }
  }
}

TEST(Items, EachGoesToTheFirstProcessorThatIsFree) {
  const std::vector<int64_t> costs = {5, 2};
  EXPECT_EQ(kernels::TimeOf({.tiles = 2, .heads = 3, .heads_per_section = 1}, costs, 2), 12);
  EXPECT_EQ(kernels::TimeOf({.tiles = 2, .heads = 3, .heads_per_section = 3}, costs, 2), 11);
}

TEST(Items, PartsOfAMillionTokensAreShortAndLeaveFewProcessorsIdle) {
  const ItemOrder order = {.tiles = 4096, .heads = 8, .heads_per_section = 1};
  for (const bool causal : {false, true}) {
    std::vector<int64_t> costs(order.tiles);
    for (int32_t tile = 0; tile < order.tiles; ++tile) costs[tile] = 8193 - 2 * tile * int{causal};
    const int64_t whole = TimeOf(order, costs, {0, order.size()});
    const double share = 1.5 * 8193 / static_cast<double>(whole);
    int32_t next = 0;
    int64_t time = 0;
    double shares = 0;
    for (const StepPart& part : CutIntoParts(order, costs, kProcessors, share)) {
      EXPECT_EQ(std::exchange(next, part.end), part.begin);
      EXPECT_LE(TimeOf(order, costs, part), 2.25 * 8193);
      time += TimeOf(order, costs, part);
      shares += part.share;
    }
    EXPECT_EQ(next, order.size());
    EXPECT_NEAR(shares, 1, 1e-9);
    EXPECT_LE(static_cast<double>(time) / static_cast<double>(whole), 1.01) << causal;
  }
}

TEST(Items, APartHasAnItemForEveryProcessorHoweverSmallItsShare) {
  const std::vector<int64_t> costs(100, 5);
  const std::vector<StepPart> parts = CutIntoParts({100, 2, 1, false}, costs, kProcessors, 1e-9);
  ASSERT_EQ(parts.size(), 4);
  EXPECT_EQ(parts[2].end, 3 * kProcessors);
  EXPECT_EQ(CutIntoParts({0, 2, 1, false}, {}, kProcessors, 0.5).size(), 1);
}

TEST(Items, LongSpansAreCutWithoutLosingAKey) {
  const int32_t keys = 2 * kLongestSum + 5;
  TileSchedule tiles = CutIntoTiles(
      {{{.length = 200}}, {{{0, {{.row = 3, .length = keys, .position = 9}}}}}}, {}, 128);
  CutLongSpans(tiles);
  for (const Tile& tile : tiles.tiles) {
    ASSERT_EQ(tile.span_count, 3);
    EXPECT_EQ(CountKeys(tile, tiles.spans), keys);
    EXPECT_EQ(tiles.spans[tile.first_span + 2].row, 3 + 2 * kLongestSum);
    EXPECT_EQ(tiles.spans[tile.first_span + 2].position, 9 + 2 * kLongestSum);
  }
}

}  // namespace
}  // namespace ringattn::kernels
