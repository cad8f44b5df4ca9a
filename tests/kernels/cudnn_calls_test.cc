// How a schedule becomes cuDNN's calls, checked pair by pair without a GPU.
#include <gmock/gmock.h>

#include <algorithm>
#include <random>

#include "kernels/cudnn/calls.h"

namespace ringattn::kernels::cudnn {
namespace {

using ::testing::ElementsAre;

constexpr int kRows = 64;

// Segments of two sequences, with gaps between some, and at any positions.
BlockSchedule RandomSchedule(std::mt19937& bits) {
  const auto below = [&](int end) { return static_cast<int32_t>(bits() % end); };
  BlockSchedule schedule;
  for (int32_t row = below(3); std::ssize(schedule.queries) < 5; row += below(4) / 3) {
    schedule.queries.push_back({row, below(9), 0, 4 * below(6) - 4, row / 14 % 2});
    row += schedule.queries.back().length;
  }
  schedule.steps.resize(1 + below(3));
  for (std::vector<Block>& step : schedule.steps) {
    std::vector<KeySegment> keys[2];
    for (int32_t row = 0, count = 0; count < 5; ++count, row += below(4) / 3) {
      row += keys[count / 3].emplace_back(KeySegment{row, 4 * below(3), 4 * below(5)}).length;
    }
    for (int32_t i = 0; i < std::ssize(schedule.queries); ++i) {
      if (below(4) > 0) step.push_back({i, keys[schedule.queries[i].sequence]});
    }
  }
  return schedule;
}

// How often each row of Q meets each row of K.
std::vector<int> PairsOf(const BlockSchedule& schedule, size_t step, bool causal) {
  std::vector<int> pairs(kRows * kRows);
  for (const Block& block : schedule.steps[step]) {
    const QuerySegment& queries = schedule.queries[block.queries];
    for (const KeySegment& keys : block.keys) {
      for (int n = 0; n < queries.length * keys.length; ++n) {
        const int i = n / keys.length;
        const int j = n % keys.length;
        const bool visible = !causal || keys.position + j <= queries.position + i;
        pairs[(queries.row + i) * kRows + keys.row + j] += visible ? 1 : 0;
      }
    }
  }
  return pairs;
}

std::vector<int> PairsOf(const CallSchedule& calls, size_t step) {
  std::vector<int> pairs(kRows * kRows);
  for (const Call& call : calls.steps[step]) {
    Piece last;
    for (int n = 0; n < call.piece_count; ++n) {
      const Piece& piece = calls.pieces[call.first_piece + n];
      EXPECT_GE(piece.query_row, last.query_row + last.queries);
      EXPECT_GE(piece.key_row, last.key_row + last.keys);
      for (int i = 0; i < piece.queries; ++i) {
        const int keys = piece.keys - (call.causal ? piece.queries - 1 - i : 0);
        EXPECT_GT(keys, 0);
        for (int j = 0; j < keys; ++j) ++pairs[(piece.query_row + i) * kRows + piece.key_row + j];
      }
      last = piece;
    }
  }
  return pairs;
}

enum class Row { kUntouched, kOpen, kWritten };

void Play(const MergeRun& run, std::vector<Row>& rows) {
  for (int row = run.row; row < run.row + run.length; ++row) {
    EXPECT_EQ(rows[row], run.resume ? Row::kOpen : Row::kUntouched);
    rows[row] = run.finish ? Row::kWritten : Row::kOpen;
  }
}

std::vector<Row> RowsAfter(const CallSchedule& calls) {
  std::vector<Row> rows(kRows);
  for (int n = 0; n < calls.blind_runs; ++n) {
    Play({.row = calls.runs[n].row, .length = calls.runs[n].length, .finish = true}, rows);
  }
  for (const std::vector<Call>& step : calls.steps) {
    for (const Call& call : step) {
      for (int n = 0; n < call.run_count; ++n) Play(calls.runs[call.first_run + n], rows);
      for (int n = 0; n < call.piece_count && call.run_count == 0; ++n) {
        const Piece& piece = calls.pieces[call.first_piece + n];
        Play({.row = piece.query_row, .length = piece.queries, .finish = true}, rows);
      }
    }
  }
  return rows;
}

TEST(CudnnCalls, CoverEachVisiblePairOnceAndWriteEachQueryOnce) {
  for (unsigned seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 bits(seed);
    const BlockSchedule schedule = RandomSchedule(bits);
    const bool causal = seed % 3 > 0;
    const CallSchedule calls = CutIntoCalls(schedule, causal);
    for (size_t step = 0; step < schedule.steps.size(); ++step) {
      ASSERT_EQ(PairsOf(calls, step), PairsOf(schedule, step, causal));
    }
    std::vector<Row> written(kRows);
    for (const QuerySegment& queries : schedule.queries) {
      std::fill_n(written.begin() + queries.row, queries.length, Row::kWritten);
    }
    ASSERT_EQ(RowsAfter(calls), written);
  }
}

TEST(CudnnCalls, AZigzagStepIsOnePiece) {
  const std::vector<KeySegment> early = {{0, 500, 500}};
  const BlockSchedule schedule = {.queries = {{0, 500, 500, 500}, {500, 500, 2000, 2000}},
                                  .steps = {{{0, early}, {1, {early[0], {500, 500, 2000}}}},
                                            {{0, {{0, 500, 0}}}, {1, {{0, 500, 0}}}},
                                            {{1, {{0, 500, 1000}, {500, 500, 1500}}}}}};
  EXPECT_THAT(
      CutIntoCalls(schedule, /*causal=*/true).pieces,
      ElementsAre(Piece{0, 1000, 0, 1000}, Piece{0, 1000, 0, 500}, Piece{500, 500, 0, 1000}));
}

TEST(CudnnCalls, ALongSequenceDoesNotShareACallWithShortOnes) {
  BlockSchedule schedule = {.steps = {{}}};
  for (int32_t i = 0, row = 0; i < 1500; ++i) {
    const int32_t length = i == 7 ? 5000 : 1 + i % 100;
    schedule.queries.push_back({row, length, 0, 0, i});
    schedule.steps[0].push_back({i, {{row, length, 0}}});
    row += length;
  }
  const CallSchedule calls = CutIntoCalls(schedule, /*causal=*/false);
  std::vector<std::pair<int, int>> sizes;
  for (const Call& call : calls.steps[0]) sizes.emplace_back(call.piece_count, call.most_queries);
  EXPECT_THAT(sizes, ElementsAre(std::pair(1024, 128), std::pair(1, 8192), std::pair(475, 128)));
  EXPECT_FALSE(calls.merges());
}

TEST(CudnnCalls, FitOnlyPlainOrCausalAttention) {
  const auto fits = [](void (*change)(AttentionProblem&)) {
    AttentionProblem problem = {.dtype = DType::kBF16, .heads = 4, .heads_per_kv_head = 2};
    change(problem);
    return FitsCalls(problem);
  };
  EXPECT_TRUE(fits([](AttentionProblem& p) { p.mask.right = 0; }));
  EXPECT_TRUE(fits([](AttentionProblem& p) { p.first_head = p.heads = 1; }));
  EXPECT_FALSE(fits([](AttentionProblem& p) { p.first_head = 1; }));
  EXPECT_FALSE(fits([](AttentionProblem& p) { p.mask.left = 5; }));
  EXPECT_FALSE(fits([](AttentionProblem& p) { p.mask.right = 5; }));
  EXPECT_FALSE(fits([](AttentionProblem& p) { p.softcap = 30; }));
  EXPECT_FALSE(fits([](AttentionProblem& p) { p.bias.kind = BiasKind::kAlibi; }));
  EXPECT_FALSE(fits([](AttentionProblem& p) { p.f32_out = true; }));
  EXPECT_FALSE(fits([](AttentionProblem& p) { p.quantized = true; }));
}

}  // namespace
}  // namespace ringattn::kernels::cudnn
