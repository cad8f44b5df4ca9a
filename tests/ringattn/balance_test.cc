// What a known block mask does to a plan: its counts, its balance and its traffic.
#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <random>

#include "absl/strings/str_format.h"
#include "ringattn/plan/cost_model.h"
#include "ringattn/plan/kept_blocks.h"
#include "ringattn/plan/plan.h"
#include "ringattn/plan/slices.h"
#include "ringattn/plan/workspace.h"
#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"

namespace ringattn::internal {
namespace {

constexpr int kRanks = 8;
constexpr int kBlock = 128;

using Rule = std::function<bool(int head, int64_t query_block, int64_t key_block)>;

AttentionSpec Masked(AttentionSpec spec, const Rule& keeps, int heads = 1, int size = kBlock) {
  spec.head_size = 128;
  const int64_t blocks = CeilDiv(spec.lengths[0], size);
  std::vector<uint8_t> kept;
  for (int head = 0; head < heads; ++head) {
    for (int64_t row = 0; row < blocks; ++row) {
      for (int64_t column = 0; column < blocks; ++column) kept.push_back(keeps(head, row, column));
    }
  }
  spec.block_mask = {size, heads, blocks, blocks,
                     std::make_shared<const std::vector<uint8_t>>(std::move(kept))};
  return spec;
}

// A video whose frames are `height` by `width` blocks. Each sees those within `reach` on every
// axis.
AttentionSpec Video(int frames, int height, int width, int reach, int size = kBlock) {
  const auto near = [reach](int64_t a, int64_t b) { return std::abs(a - b) <= reach; };
  const int area = height * width;
  return Masked(
      {.heads = 8, .lengths = {int64_t{frames} * area * size}},
      [&](int, int64_t a, int64_t b) {
        return near(a / area, b / area) && near(a % area / width, b % area / width) &&
               near(a % width, b % width);
      },
      1, size);
}

// Of these numbers of blocks, end to end in one sequence.
AttentionSpec Documents(const std::vector<int>& blocks, bool causal, int size = kBlock) {
  std::vector<size_t> document;
  for (size_t i = 0; i < blocks.size(); ++i) document.insert(document.end(), blocks[i], i);
  return Masked(
      {.heads = 8, .lengths = {std::ssize(document) * size}, .causal = causal},
      [&](int, int64_t a, int64_t b) { return document[a] == document[b]; }, 1, size);
}

// The busiest rank's kept blocks over the mean, counted from the mask's bytes. It takes one
// sequence on shards of whole blocks.
double Skew(const ValidSpec& spec, const Layout& layout) {
  const BlockMask& mask = *spec->block_mask;
  std::vector<double> blocks(layout.mesh.ranks());
  for (int rank = 0; rank < layout.mesh.ranks(); ++rank) {
    const int groups = layout.mesh.head_groups;
    const HeadRange places = HeadsOfGroup(spec, layout, rank % groups).query;
    for (const TokenRange& range : PositionShard(spec, Side::kQuery, layout, rank / groups)) {
      EXPECT_EQ(range.position % mask.block_size, 0);
      const int64_t end = CeilDiv(range.position + range.length, mask.block_size);
      for (int64_t row = range.position / mask.block_size; row < end; ++row) {
        for (int place = places.first; place < places.first + places.count; ++place) {
          const int head = layout.HeadAt(place) % mask.heads;
          const auto first =
              mask.kept->begin() + (head * mask.query_blocks + row) * mask.key_blocks;
          blocks[rank] += std::count(first, first + (spec->causal ? row + 1 : mask.key_blocks), 1);
        }
      }
    }
  }
  return std::ranges::max(blocks) * blocks.size() / std::reduce(blocks.begin(), blocks.end());
}

ValidSpec Unmasked(AttentionSpec spec) {
  spec.block_mask.reset();
  return ValidSpec::From(std::move(spec)).value();
}

// What the ring moves, over what it would without the mask.
double Traffic(const ValidSpec& spec, const Layout& layout) {
  const ValidSpec whole = Unmasked(*spec);
  return static_cast<double>(ExchangedBytes(spec, layout)) /
         ExchangedBytes(whole, ChooseLayout(whole, layout.mesh.ranks(), layout.mesh.strategy()));
}

TEST(KeptBlocks, CountsWhatTheDefinitionDoes) {
  for (uint64_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 bits(seed);
    const auto below = [&](int64_t limit) { return static_cast<int64_t>(bits() % limit); };
    const int64_t queries = 1 + below(300);
    const int64_t keys = seed % 3 == 0 ? 4000 + below(5000) : 1 + below(500);
    AttentionSpec given = {.heads = 5,
                           .head_size = 8,
                           .lengths = {queries},
                           .kv_lengths = {keys},
                           .causal = below(2) == 0};
    if (below(2) == 0) given.window = {below(keys), below(200)};
    const int size = below(2) == 0 ? 64 : 128;
    given.block_mask = test::RandomBlockMask(given, size, below(2) == 0 ? 1 : 5, 0.4, seed);
    const BlockMask& mask = *given.block_mask;
    ASSERT_OK_AND_ASSIGN(const ValidSpec spec, ValidSpec::From(given));
    const KeptBlocks& kept = *spec.kept_blocks();

    const int64_t first_query = below(queries);
    const int64_t first_key = below(keys);
    const TokenRange rows = {0, first_query, 1 + below(queries - first_query)};
    const RowRun columns = {first_key, 1 + below(keys - first_key)};
    double total = 0;
    for (int head = 0; head < 5; ++head) {
      double pairs = 0;
      for (int64_t i = rows.position; i < rows.position + rows.length; ++i) {
        const int64_t row = head % mask.heads * mask.query_blocks + i / size;
        for (int64_t j = columns.row; j < columns.end(); ++j) {
          const int64_t r = j - (i + keys - queries);
          const bool block = (*mask.kept)[row * mask.key_blocks + j / size] != 0;
          if (j % 61 == 0) {
            ASSERT_EQ(kept.Keeps(head, i, j), block);
          }
          pairs += block && -spec.mask().left <= r && r <= spec.mask().right;
        }
      }
      EXPECT_EQ(kept.Pairs(SegmentOf(spec, rows), columns, head), pairs);
      total += pairs;
    }
    EXPECT_DOUBLE_EQ(kept.Pairs(SegmentOf(spec, rows), columns), total / 5);
  }
}

// docs/architecture.md has the figures that this prints.
TEST(Balance, EightRanksGetEvenWorkAndMoveLess) {
  const std::vector<int> uneven = {230, 12, 3, 96, 40, 7, 1, 150, 25, 2, 60, 18, 330, 5, 45};
  const std::tuple<const char*, AttentionSpec, double> cases[] = {
      {"3D window, 24 frames", Video(24, 4, 6, 1), 0.2},
      {"wide 3D window, 24 frames", Video(24, 4, 6, 3), 0.4},
      {"3D window, 8 frames", Video(8, 2, 4, 1, 64), 0.5},
      {"documents", Documents(uneven, false), 0.7},
      {"causal documents", Documents(uneven, true), 0.7},
      {"few documents", Documents({3, 20, 1, 9, 24, 2, 5}, false), 0.7},
      {"few causal documents", Documents({3, 20, 1, 9, 24, 2, 5}, true), 0.7},
  };
  for (const auto& [name, given, most_traffic] : cases) {
    SCOPED_TRACE(name);
    ASSERT_OK_AND_ASSIGN(const ValidSpec spec, ValidSpec::From(given));
    const Layout ring = ChooseLayout(spec, kRanks, Strategy::kRing);
    const Layout hybrid = ChooseLayout(spec, kRanks, Strategy::kHybrid);
    EXPECT_LE(Skew(spec, ring), 1.05);
    EXPECT_LE(Skew(spec, hybrid), 1.05);
    EXPECT_LE(Traffic(spec, ring), most_traffic);
    EXPECT_LT(Traffic(spec, hybrid), 1);
    double pairs = 0;
    for (const StepLoad& step : SurveySteps(spec, ring)) pairs += step.pairs;
    const double waits = pairs / std::pow(given.block_mask->block_size, 2) /
                         (spec.kept_blocks()->BlocksOfHead(0) / kRanks);
    if (spec->lengths[0] > 10'000) {
      EXPECT_LE(waits, 1.05);
    }
    absl::PrintF(
        "%s: density %.3f, skew %.3f (%.3f on equal shards, %.3f step by step), traffic %.3f\n",
        name, spec.kept_blocks()->density(), Skew(spec, ring),
        Skew(spec, ChooseLayout(Unmasked(given), kRanks, Strategy::kRing)), waits,
        Traffic(spec, ring));
  }
}

TEST(Balance, RandomDocumentsAreEvenWithinFivePercent) {
  std::mt19937_64 bits(1);
  for (int round = 0; round < 100; ++round) {
    std::vector<int> blocks;
    const int total = 64 << round % 4;
    for (int left = total; left > 0; left -= blocks.back()) {
      blocks.push_back(std::min(left, 1 + static_cast<int>(bits() % (total >> (1 + bits() % 4)))));
    }
    SCOPED_TRACE(testing::PrintToString(blocks));
    ASSERT_OK_AND_ASSIGN(
        const ValidSpec spec,
        ValidSpec::From(Documents(blocks, round % 3 == 0, round % 5 == 0 ? 64 : 128)));
    const Layout layout = ChooseLayout(spec, kRanks, Strategy::kRing);
    EXPECT_LE(Skew(spec, layout), 1.05);
    EXPECT_LT(Traffic(spec, layout), 1);
  }
}

// Head h sees a band of 2 h blocks to either side.
AttentionSpec Bands(int heads, int kv_heads) {
  return Masked(
      {.heads = heads, .kv_heads = kv_heads, .lengths = {256 * kBlock}},
      [](int head, int64_t a, int64_t b) { return std::abs(a - b) <= head * 2; }, heads);
}

TEST(Balance, HeadsAreDealtByTheirWork) {
  for (const auto& [heads, kv_heads] : {std::pair(40, 40), std::pair(32, 1), std::pair(48, 24)}) {
    for (const Strategy strategy : {Strategy::kUlysses, Strategy::kHybrid}) {
      SCOPED_TRACE(
          absl::StrFormat("%d/%d heads, %s", heads, kv_heads, std::string(Name(strategy))));
      ASSERT_OK_AND_ASSIGN(const ValidSpec spec, ValidSpec::From(Bands(heads, kv_heads)));
      Layout layout = ChooseLayout(spec, kRanks, strategy);
      EXPECT_LE(Skew(spec, layout), 1.05);
      const int sharing = heads / kv_heads;
      for (int place = 0; place < heads; ++place) {
        EXPECT_EQ(layout.HeadAt(place) / sharing, layout.HeadAt(place - place % sharing) / sharing);
      }
      layout.head_order = layout.head_starts = {};
      EXPECT_GT(Skew(spec, layout), 1.5);
    }
  }
}

TEST(Balance, ADenseBiasKeepsTheHeadsInOrder) {
  AttentionSpec given = Bands(40, 40);
  given.dense_bias = {DType::kF16, given.lengths[0], given.lengths[0]};
  ASSERT_OK_AND_ASSIGN(const ValidSpec spec, ValidSpec::From(given));
  const Layout layout = ChooseLayout(spec, 4, Strategy::kUlysses);
  EXPECT_TRUE(std::ranges::is_sorted(layout.head_order));
  EXPECT_LE(Skew(spec, layout), 1.15);
}

TEST(Balance, ShardsAndSegmentsStartAtMultiplesOf128) {
  AttentionSpec given = {
      .heads = 1, .head_size = 64, .lengths = {50'001, 777, 30'000}, .window = Window{9000, 5}};
  given.block_mask = test::RandomBlockMask(given, 64, 1, 0.02, 1);
  for (const bool known : {true, false}) {
    if (!known) given.block_mask->kept = nullptr;
    ASSERT_OK_AND_ASSIGN(const ValidSpec spec, ValidSpec::From(given));
    const Layout layout = ChooseLayout(spec, 5, Strategy::kRing);
    for (int position = 0; position < 5; ++position) {
      const kernels::BlockSchedule schedule = MakePlan(spec, layout, position).schedule;
      for (const kernels::QuerySegment& queries : schedule.queries)
        EXPECT_EQ(queries.index % 128, 0);
      for (const std::vector<kernels::Block>& step : schedule.steps) {
        for (const kernels::Block& block : step) {
          for (const kernels::KeySegment& keys : block.keys) EXPECT_EQ(keys.position % 128, 0);
        }
      }
    }
  }
}

TEST(Balance, AMaskFullOfHolesTakesFewMessagesAndSegments) {
  ASSERT_OK_AND_ASSIGN(
      const ValidSpec spec,
      ValidSpec::From(Masked({.heads = 1, .lengths = {2048 * kBlock}},
                             [](int, int64_t, int64_t column) { return column % 4 == 0; })));
  const Plan plan = MakePlan(spec, ChooseLayout(spec, kRanks, Strategy::kRing), 3);
  for (size_t step = 0; step < plan.steps.size(); ++step) {
    EXPECT_LE(plan.steps[step].receives.size(), 20U);
    for (const kernels::Block& block : plan.schedule.steps[step])
      EXPECT_LE(block.keys.size(), step == 0 ? 1U : 20U);
  }
}

TEST(Balance, FetchedKeysShareStepsWithinFourShardsOfMemory) {
  for (const int reach : {1, 8}) {
    ASSERT_OK_AND_ASSIGN(const ValidSpec spec, ValidSpec::From(Video(32, 2, 4, reach)));
    const Plan plan = MakePlan(spec, ChooseLayout(spec, 16, Strategy::kRing), 7);
    EXPECT_EQ(plan.steps.size() == 2, reach == 1);
    EXPECT_LE(plan.max_received_rows * (reach == 1 ? 1 : 2), 4 * spec->lengths[0] / 16);
  }
}

TEST(Balance, TheCostModelAndSlicesCountKeptBlocks) {
  ASSERT_OK_AND_ASSIGN(const ValidSpec spec, ValidSpec::From(Documents(std::vector(8, 64), false)));
  const ValidSpec whole = Unmasked(*spec);
  const Hardware hardware = {
      .ranks_per_node = 8, .flops = 6e14, .node_bytes = 3e11, .latency_seconds = 1e-5};
  const auto seconds = [&](const ValidSpec& of, int ranks) {
    return EstimateStrategies({of}, hardware, ranks, Strategy::kAuto)[0].seconds;
  };
  EXPECT_DOUBLE_EQ(seconds(spec, 1), seconds(whole, 1) / 8);
  EXPECT_DOUBLE_EQ(seconds(spec, 8), seconds(spec, 1) / 8);  // Each rank has a document to itself.

  const kernels::BlockSchedule schedule = MakePlan(spec, {}, 0).schedule;
  const SliceSize size = {.pairs = 1 << 24, .row_multiple = 256};
  EXPECT_EQ(CutIntoSlices(schedule, {}, size).pairs.size(), 256U);
  EXPECT_EQ(CutIntoSlices(schedule, {}, size, spec.kept_blocks().get()).pairs.size(), 32U);
}

}  // namespace
}  // namespace ringattn::internal
