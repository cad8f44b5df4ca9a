#include "ringattn/plan/cost_model.h"

#include <random>

#include "ringattn/plan/plan.h"
#include "ringattn/plan/workspace.h"
#include "tests/support/status_matchers.h"

namespace ringattn::internal {
namespace {

constexpr Hardware kNode = {.ranks_per_node = 8,
                            .flops = 600e12,
                            .f32_flops = 15e12,
                            .node_bytes = 300e9,
                            .network_bytes = 40e9,
                            .latency_seconds = 20e-6};

ValidSpec Sequence(int64_t tokens, AttentionSpec spec = {.heads = 32}) {
  spec.dtype = DType::kBF16;
  spec.head_size = 128;
  spec.lengths = {tokens};
  return *ValidSpec::From(std::move(spec));
}

Estimate Choice(const ValidSpec& spec, int ranks, Strategy strategy = Strategy::kAuto) {
  return EstimateStrategies({spec}, kNode, ranks, strategy)[0];
}

TEST(VisiblePairs, AgreesWithCounting) {
  std::mt19937 random(7);
  const auto draw = [&] { return static_cast<int32_t>(random() % 40); };
  for (int round = 0; round < 2000; ++round) {
    kernels::Mask mask;
    if (round % 2 == 0) mask.left = draw();
    if (round % 3 != 0) mask.right = draw();
    const RowRun queries = {draw() - 10, draw()};
    const RowRun keys = {draw(), draw()};
    int pairs = 0;
    for (int64_t i = queries.row; i < queries.end(); ++i) {
      for (int64_t j = keys.row; j < keys.end(); ++j) {
        pairs += i - j <= mask.left && j - i <= mask.right;
      }
    }
    ASSERT_EQ(VisiblePairs(mask, queries, keys), pairs) << "round " << round;
  }
}

TEST(CostModel, CountsTheBytesThatThePlanMoves) {
  const ValidSpec spec = Sequence(1 << 16, {.heads = 32, .kv_heads = 8});
  for (const Estimate& estimate : EstimateStrategies({spec}, kNode, 8, Strategy::kAuto)) {
    int64_t bytes = 0;
    for (const StepCost& step : estimate.steps) bytes += step.bytes;
    EXPECT_EQ(8 * bytes, ExchangedBytes(spec, estimate.layout));
  }
}

TEST(CostModel, HidesALongRingsTransfers) {
  const ValidSpec spec = Sequence(1 << 17);
  EXPECT_EQ(Choice(spec, 8).layout.mesh, (Mesh{1, 8}));
  EXPECT_NEAR(Choice(spec, 1).seconds / Choice(spec, 8).seconds, 8, 0.05);
}

TEST(CostModel, HidesAllButTheEndsOfAnAllToAll) {
  const ValidSpec spec = Sequence(75'600, {.heads = 40});
  const Estimate ulysses = Choice(spec, 8, Strategy::kUlysses);
  ASSERT_EQ(ulysses.steps.size(), 1U + 5 + 1);
  double moving = 0;
  for (const StepCost& step : ulysses.steps) moving += step.transfer_seconds;
  const double exposed =
      ulysses.steps.front().transfer_seconds + ulysses.steps.back().transfer_seconds;
  EXPECT_NEAR(exposed / moving, 0.2, 1e-6);
  const double latencies = (7 + 5 + 7) * kNode.latency_seconds;
  EXPECT_NEAR(ulysses.seconds, Choice(spec, 1).seconds / 8 + exposed + latencies, 1e-9);
  // One head of a short sequence would not fill a GPU.
  EXPECT_EQ(Choice(Sequence(4608, {.heads = 24}), 8, Strategy::kUlysses).steps.size(), 3U);
}

TEST(CostModel, HalvesCausalWork) {
  const double full = Choice(Sequence(1 << 18), 8).seconds;
  EXPECT_NEAR(Choice(Sequence(1 << 18, {.heads = 32, .causal = true}), 8).seconds / full, 0.5,
              0.01);
}

TEST(CostModel, TradesRowsForHeadsWhereTheNetworkWouldStallARing) {
  const ValidSpec spec = Sequence(1 << 18);
  const Estimate choice = Choice(spec, 64);
  EXPECT_EQ(choice.layout.mesh, (Mesh{8, 8}));
  EXPECT_LT(2 * choice.seconds, Choice(spec, 64, Strategy::kRing).seconds);
}

TEST(CostModel, KeepsTheRingWhereHeadsCannotBeShared) {
  EXPECT_EQ(Choice(Sequence(1 << 14, {.heads = 1}), 8).layout.mesh, (Mesh{1, 8}));
}

TEST(CostModel, WeighsACallersShards) {
  const ValidSpec spec = Sequence(1 << 17);
  const auto choice = [&](int64_t first) {
    const Shards given = {{{{0, 0, first, 0}}, {{0, first, (1 << 17) - first, 0}}}};
    return EstimateStrategies({spec}, kNode, 2, Strategy::kAuto, *CheckShards(spec, 2, given))[0];
  };
  EXPECT_EQ(choice(1 << 16).layout.mesh, (Mesh{1, 2}));
  // A ring would wait for the fuller rank, but heads are shared equally.
  EXPECT_EQ(choice(1 << 14).layout.mesh, (Mesh{2, 1}));
  EXPECT_EQ(ShardOf(spec, Side::kKey, choice(1 << 14).layout, 0)[0].length, 1 << 14);
}

TEST(CostModel, GivesRanksOnlyWhereTheyPayOff) {
  const auto ranks = [](int64_t tokens, const Hardware& hardware, int most) {
    return ChooseRanks({Sequence(tokens)}, hardware, most, Strategy::kAuto);
  };
  EXPECT_EQ(ranks(2048, kNode, 8), 1);
  EXPECT_EQ(ranks(1 << 17, kNode, 7), 7);
  EXPECT_EQ(ranks(1 << 17, kNode, 16), 16);
  Hardware slow = kNode;
  slow.network_bytes = 1e9;
  EXPECT_EQ(ranks(1 << 17, slow, 16), 8);
}

TEST(CostModel, NeedsOnlyTheRatesThatAJobUses) {
  const Hardware one_node = {.ranks_per_node = 8, .flops = 1, .node_bytes = 1};
  EXPECT_TRUE(CanEstimate(one_node, DType::kF16, 8));
  EXPECT_FALSE(CanEstimate(one_node, DType::kF16, 9));
  EXPECT_FALSE(CanEstimate(one_node, DType::kF32, 1));
}

}  // namespace
}  // namespace ringattn::internal
