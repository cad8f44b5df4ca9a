// Properties of the sharding and the plan, on random jobs. Keys are followed by name through every
// transfer, so nothing here trusts the plan's own idea of what a buffer holds.
#include "ringattn/plan/plan.h"

#include <algorithm>
#include <random>
#include <set>

#include "ringattn/plan/workspace.h"
#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"

namespace ringattn::internal {
namespace {

using Token = std::pair<int64_t, int64_t>;  // Sequence and position.
using Tokens = std::vector<Token>;

Tokens TokensOf(const std::vector<TokenRange>& shard) {
  Tokens tokens;
  for (const TokenRange& range : shard) {
    EXPECT_GT(range.length, 0);
    EXPECT_EQ(range.row, std::ssize(tokens));
    for (int64_t i = 0; i < range.length; ++i) {
      tokens.emplace_back(range.sequence, range.position + i);
    }
  }
  return tokens;
}

ValidSpec Valid(AttentionSpec spec) {
  if (spec.heads == 0) spec.heads = 1;
  spec.head_size = 64;
  return ValidSpec::From(std::move(spec)).value();
}

struct Case {
  ValidSpec spec;
  Layout layout;

  bool Sees(Token query, Token key) const {
    const int64_t r =
        key.second - (query.second + spec->kv_lengths[query.first] - spec->lengths[query.first]);
    return query.first == key.first && Keeps(query, key) && (!spec->causal || r <= 0) &&
           (!spec->window || (-spec->window->left <= r && r <= spec->window->right));
  }
  // In any head.
  bool Keeps(Token query, Token key) const {
    if (!spec->block_mask) return true;
    const BlockMask& mask = *spec->block_mask;
    for (int head = 0; head < mask.heads; ++head) {
      const int64_t row = head * mask.query_blocks + query.second / mask.block_size;
      if ((*mask.kept)[row * mask.key_blocks + key.second / mask.block_size] != 0) return true;
    }
    return false;
  }
  Tokens Queries(int position) const {
    return TokensOf(PositionShard(spec, Side::kQuery, layout, position));
  }
};

Case RandomCase(uint64_t seed) {
  std::mt19937_64 bits(seed);
  const auto below = [&](int limit) { return static_cast<int>(bits() % limit); };
  AttentionSpec spec = {.causal = below(2) == 0};
  const bool cross = below(3) == 0;
  const int sequences = 1 + below(5);
  const int limit = below(2) == 0 ? 10 : 400 / sequences;
  for (int i = 0; i < sequences; ++i) {
    spec.lengths.push_back(below(limit));
    if (cross) spec.kv_lengths.push_back(below(limit));
  }
  if (below(2) == 0) spec.window = {below(limit) / (1 + below(8)), below(limit) / (1 + below(8))};
  return {Valid(spec),
          {{1 + below(3), 1 + below(9)}, below(2) ? TokenOrder::kZigzag : TokenOrder::kContiguous}};
}

// On the library's shards or on even ones, which cut through blocks. A few have keys enough for a
// transfer to be cut into more runs than it may have.
Case RandomMaskedCase(uint64_t seed) {
  std::mt19937_64 bits(seed);
  const auto below = [&](int limit) { return static_cast<int>(bits() % limit); };
  AttentionSpec spec = {.heads = 3, .causal = below(2) == 0};
  const bool wide = seed % 10 == 0;
  const bool cross = wide || below(3) == 0;
  for (int sequences = wide ? 1 : 1 + below(3), i = 0; i < sequences; ++i) {
    spec.lengths.push_back(below(wide ? 150 : 1500 / sequences));
    if (cross) spec.kv_lengths.push_back(wide ? 25'000 : below(1500 / sequences));
  }
  if (!wide && below(3) == 0) spec.window = {below(600), below(300)};
  const double density = wide ? 0.1 : 0.03 * (1 << below(5));
  spec.block_mask = test::RandomBlockMask(spec, 64 << below(2), below(2) ? 1 : 3, density, seed);
  const ValidSpec valid = Valid(spec);
  const int ranks = wide ? 2 : 1 + below(8);
  if (below(3) == 0) return {valid, {{1, ranks}, TokenOrder::kZigzag}};
  return {valid, ChooseLayout(valid, ranks, below(3) == 0 ? Strategy::kHybrid : Strategy::kRing)};
}

// The keys that each position holds at each step.
using Holdings = std::vector<std::vector<Tokens>>;

void Deliver(const std::vector<Plan>& plans, size_t step, int to, Holdings& held) {
  const PlanStep& own = plans[to].steps[step];
  constexpr Token kUnwritten = {-1, -1};
  Tokens& buffer = held[to].emplace_back(own.key_rows, kUnwritten);
  for (int from = 0; from < std::ssize(plans); ++from) {
    const PlanStep& other = plans[from].steps[step];
    const Tokens& source = held[from][other.forwards ? step - 1 : 0];
    auto receive = std::ranges::find(own.receives, from, &Transfer::peer);
    for (const Transfer& send : other.sends) {
      if (send.peer != to) continue;
      ASSERT_NE(receive, own.receives.end());
      ASSERT_EQ(std::tuple(receive->peer, receive->to_row, receive->rows),
                std::tuple(from, send.to_row, send.rows));
      ++receive;
      ASSERT_LE(send.to_row + send.rows, std::ssize(buffer));
      ASSERT_LE(send.from_row + send.rows, std::ssize(source));
      std::copy_n(source.begin() + send.from_row, send.rows, buffer.begin() + send.to_row);
    }
  }
  int64_t received = 0;
  for (const Transfer& receive : own.receives) received += receive.rows;
  ASSERT_EQ(received, own.key_rows);
  ASSERT_EQ(std::ranges::count(buffer, kUnwritten), 0);
  ASSERT_LE(own.key_rows, plans[0].max_received_rows);
}

void Simulate(const Case& job, std::vector<Plan>& plans, Holdings& held) {
  const int size = job.layout.mesh.ring_size;
  for (int position = 0; position < size; ++position) {
    plans.push_back(MakePlan(job.spec, job.layout, position));
    held.push_back({TokensOf(PositionShard(job.spec, Side::kKey, job.layout, position))});
    ASSERT_EQ(plans.back().steps.size(), plans[0].steps.size());
    ASSERT_EQ(plans.back().schedule.steps.size(), plans[0].steps.size());
  }
  for (size_t step = 1; step < plans[0].steps.size(); ++step) {
    for (int to = 0; to < size; ++to) ASSERT_NO_FATAL_FAILURE(Deliver(plans, step, to, held));
  }
}

// How often the schedule brings each query row together with each key position.
std::vector<std::vector<int>> CountMeetings(const Case& job, const Tokens& queries,
                                            const Plan& plan, const std::vector<Tokens>& held) {
  std::vector<std::vector<int>> meetings;
  for (const Token& query : queries) meetings.emplace_back(job.spec->kv_lengths[query.first]);
  for (size_t step = 0; step < held.size(); ++step) {
    std::set<int> seen;
    for (const kernels::Block& block : plan.schedule.steps[step]) {
      EXPECT_TRUE(seen.insert(block.queries).second);
      const kernels::QuerySegment& segment = plan.schedule.queries[block.queries];
      const auto [sequence, index] = queries.at(segment.row);
      EXPECT_EQ(segment.index, index);
      EXPECT_EQ(segment.position,
                index + job.spec->kv_lengths[sequence] - job.spec->lengths[sequence]);
      for (const kernels::KeySegment& keys : block.keys) {
        for (int j = 0; j < keys.length; ++j) {
          EXPECT_EQ(held[step].at(keys.row + j), Token(sequence, keys.position + j));
          for (int i = 0; i < segment.length; ++i) ++meetings[segment.row + i][keys.position + j];
        }
      }
    }
  }
  return meetings;
}

TEST(Sharding, GivesEveryTokenToOneRankEvenly) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    const Case job = RandomCase(seed);
    Tokens all;
    std::set<size_t> sizes;
    for (int rank = 0; rank < job.layout.mesh.ranks(); ++rank) {
      const Tokens tokens = TokensOf(ShardOf(job.spec->lengths, job.layout, rank));
      EXPECT_TRUE(std::is_sorted(tokens.begin(), tokens.end()));
      all.insert(all.end(), tokens.begin(), tokens.end());
      sizes.insert(tokens.size());
    }
    std::sort(all.begin(), all.end());
    EXPECT_EQ(all, TokensOf(ShardOf(job.spec->lengths, {}, 0)));
    EXPECT_LE(*sizes.rbegin() - *sizes.begin(), 1U);
  }
}

TEST(Sharding, ChoosesTheMeshOfEachStrategy) {
  const auto mesh = [](int heads, int kv_heads, int ranks, Strategy strategy) {
    return ChooseLayout(Valid({.heads = heads, .kv_heads = kv_heads, .lengths = {9}}), ranks,
                        strategy)
        .mesh;
  };
  EXPECT_EQ(mesh(8, 8, 8, Strategy::kRing), (Mesh{1, 8}));
  EXPECT_EQ(mesh(3, 3, 8, Strategy::kUlysses), (Mesh{8, 1}));
  EXPECT_EQ(mesh(8, 8, 8, Strategy::kHybrid), (Mesh{4, 2}));
  EXPECT_EQ(mesh(8, 2, 8, Strategy::kHybrid), (Mesh{2, 4}));
  EXPECT_EQ(mesh(3, 3, 4, Strategy::kHybrid), (Mesh{2, 2}));
  EXPECT_EQ(mesh(8, 8, 7, Strategy::kHybrid), (Mesh{1, 7}));
}

void ExpectEveryVisiblePairOnce(Case (*make)(uint64_t seed), uint64_t count) {
  for (uint64_t seed = 0; seed < count; ++seed) {
    SCOPED_TRACE(seed);
    const Case job = make(seed);
    std::vector<Plan> plans;
    Holdings held;
    ASSERT_NO_FATAL_FAILURE(Simulate(job, plans, held));
    for (int position = 0; position < std::ssize(plans); ++position) {
      const Tokens queries = job.Queries(position);
      const auto meetings = CountMeetings(job, queries, plans[position], held[position]);
      for (size_t row = 0; row < queries.size(); ++row) {
        for (int key = 0; key < std::ssize(meetings[row]); ++key) {
          if (job.Sees(queries[row], {queries[row].first, key})) {
            ASSERT_EQ(meetings[row][key], 1) << "row " << row << ", key " << key;
          }
        }
      }
    }
  }
}

TEST(Plan, CoversEveryVisiblePairExactlyOnce) { ExpectEveryVisiblePairOnce(RandomCase, 300); }

TEST(Plan, CoversEveryPairThatABlockMaskKeepsExactlyOnce) {
  ExpectEveryVisiblePairOnce(RandomMaskedCase, 120);
}

TEST(Sharding, GivesEveryTokenOfAMaskedJobToOneRank) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const Case job = RandomMaskedCase(seed);
    if (!job.layout.shards) continue;
    const Shards& shards = *job.layout.shards;
    EXPECT_OK(CheckShards(job.spec, job.layout.mesh.ranks(), shards)) << seed;
    EXPECT_TRUE(job.spec->lengths != job.spec->kv_lengths || shards.queries == shards.keys) << seed;
  }
}

TEST(Plan, WindowsMoveOnlyVisibleKeysAndRingsOnlyUseNeighbours) {
  for (uint64_t seed = 300; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    const Case job = RandomCase(seed);
    std::vector<Plan> plans;
    Holdings held;
    ASSERT_NO_FATAL_FAILURE(Simulate(job, plans, held));
    int64_t moved = 0;
    for (int position = 0; position < std::ssize(plans); ++position) {
      const Tokens queries = job.Queries(position);
      for (size_t step = 1; step < held[position].size(); ++step) {
        moved += std::ssize(held[position][step]);
        if (job.spec->window) {
          for (const Token& key : held[position][step]) {
            ASSERT_TRUE(std::any_of(queries.begin(), queries.end(),
                                    [&](Token query) { return job.Sees(query, key); }));
          }
        } else {
          for (const Transfer& send : plans[position].steps[step].sends) {
            ASSERT_EQ(send.peer, (position + 1) % std::ssize(plans));
          }
        }
      }
    }
    EXPECT_EQ(CountMovedRows(job.spec, job.layout), moved);
  }
}

// The visible pairs in a plan's blocks, under a causal mask.
int64_t CausalWork(const Plan& plan) {
  int64_t work = 0;
  for (const std::vector<kernels::Block>& step : plan.schedule.steps) {
    for (const kernels::Block& block : step) {
      const kernels::QuerySegment& queries = plan.schedule.queries[block.queries];
      for (const kernels::KeySegment& keys : block.keys) {
        for (int i = 0; i < queries.length; ++i) {
          work += std::clamp(queries.position + i + 1 - keys.position, 0, keys.length);
        }
      }
    }
  }
  return work;
}

TEST(Plan, BalancesCausalWorkWithinFivePercent) {
  std::mt19937_64 bits(1);
  for (int round = 0; round < 30; ++round) {
    const int ranks = 2 + static_cast<int>(bits() % 11);
    AttentionSpec spec = {.causal = true};
    for (int64_t total = 0; total < 4096 * ranks; total += spec.lengths.back()) {
      spec.lengths.push_back(static_cast<int64_t>(bits() % (round % 2 ? 8192 * ranks : 3000)));
    }
    const ValidSpec valid = Valid(spec);
    const Layout layout = ChooseLayout(valid, ranks, Strategy::kRing);
    std::set<int64_t> work;
    for (int rank = 0; rank < ranks; ++rank) work.insert(CausalWork(MakePlan(valid, layout, rank)));
    EXPECT_LE(*work.rbegin(), 1.05 * *work.begin()) << "round " << round;
  }
}

TEST(Plan, ANarrowWindowTakesThreeStepsOnAnyRing) {
  const ValidSpec spec = Valid({.lengths = {1 << 20}, .window = Window{64, 64}});
  const Layout layout = ChooseLayout(spec, 16, Strategy::kRing);
  EXPECT_EQ(MakePlan(spec, layout, 5).steps.size(), 3U);
  EXPECT_EQ(CountMovedRows(spec, layout), 15 * 2 * 64);
}

TEST(Plan, ManyShortSequencesTravelInOneMessageAStep) {
  const ValidSpec spec = Valid({.lengths = std::vector<int64_t>(5000, 37), .causal = true});
  for (const PlanStep& step : MakePlan(spec, ChooseLayout(spec, 4, Strategy::kRing), 0).steps) {
    EXPECT_LE(step.sends.size(), 1U);
  }
}

TEST(Plan, SelfSendsFillTheSameBuffersFromOwnRows) {
  const ValidSpec spec = Valid({.lengths = {403}, .causal = true});
  const Plan plan = MakePlan(spec, ChooseLayout(spec, 4, Strategy::kRing), 3);
  ASSERT_OK_AND_ASSIGN(const Plan alone, WithSelfSends(plan));
  for (size_t step = 1; step < plan.steps.size(); ++step) {
    int64_t row = 0;
    for (const Transfer& send : alone.steps[step].sends) {
      EXPECT_EQ(std::tuple(send.peer, send.to_row, send.from_row),
                std::tuple(0, row, row % plan.key_rows));
      EXPECT_LE(send.from_row + send.rows, plan.key_rows);
      row += send.rows;
    }
    EXPECT_EQ(row, plan.steps[step].key_rows);
  }
}

TEST(Plan, InEightBitsOnlyWholePagesMove) {
  constexpr int kPage = kernels::kPageKeys;
  for (uint64_t seed = 600; seed < 700; ++seed) {
    SCOPED_TRACE(seed);
    const Case job = RandomCase(seed);
    AttentionSpec spec = *job.spec;
    spec.sage = Sage{};
    for (const PlanStep& step : MakePlan(Valid(spec), job.layout, 0).steps) {
      EXPECT_EQ(step.key_rows % kPage, 0);
      for (const Transfer& send : step.sends) {
        EXPECT_EQ((send.from_row | send.to_row | send.rows) % kPage, 0);
      }
    }
  }
}

TEST(Plan, SelfSendsInEightBitsNeedWholePages) {
  const ValidSpec spec = Valid({.lengths = {1000}, .sage = Sage{}});
  EXPECT_TRUE(test::FailsWith(WithSelfSends(MakePlan(spec, {{1, 4}}, 0)),
                              absl::StatusCode::kInvalidArgument, "multiple of 128"));
}

TEST(Workspace, EightBitsHalveTheRingsTraffic) {
  AttentionSpec spec = {.heads = 8, .lengths = {65536}};
  const auto exact = static_cast<double>(ExchangedBytes(Valid(spec), {{1, 8}}));
  spec.sage = Sage{};
  EXPECT_NEAR(ExchangedBytes(Valid(spec), {{1, 8}}) / exact, 0.5, 0.01);
}

TEST(Workspace, CountsTheBytesOfEachStrategy) {
  const ValidSpec spec = Valid({.heads = 8, .lengths = {4096}});
  constexpr int64_t kTensor = 4096 * 8 * 64 * 2;
  constexpr int64_t kLse = 4096 * 8 * 4;
  EXPECT_EQ(ExchangedBytes(spec, {}), 0);
  EXPECT_EQ(ExchangedBytes(spec, {{1, 4}}), 3 * 2 * kTensor);
  EXPECT_EQ(ExchangedBytes(spec, {{4, 1}}), (4 * kTensor + kLse) * 3 / 4);
}

TEST(Workspace, DependsOnARanksOwnTokensNotOnTheRing) {
  const auto bytes = [](int ranks) {
    const ValidSpec spec = Valid({.heads = 8, .lengths = {int64_t{ranks} << 17}});
    return ExecutorBytes(spec, {{1, ranks}}, 0, false);
  };
  EXPECT_LE(bytes(32), 1.05 * bytes(4));
}

}  // namespace
}  // namespace ringattn::internal
