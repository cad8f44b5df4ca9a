// Restates a block schedule as calls of cuDNN's attention. Pure, and free of CUDA.
//
// One call takes a ragged batch of pieces. cuDNN cannot continue a running state, so the results
// of a query's pieces are merged one after another.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/block_attention.h"

namespace ringattn::kernels::cudnn {

inline constexpr int32_t kMostPieces = 1024;  // Of one call.

// Consecutive rows of Q against consecutive rows of K and V. In a causal call, the last query sees
// all the keys, each query before it sees one fewer, and the first still sees one.
struct Piece {
  int32_t query_row = 0;
  int32_t queries = 0;
  int32_t key_row = 0;
  int32_t keys = 0;

  bool operator==(const Piece&) const = default;
};

// Rows of one piece that are merged in the same way.
struct MergeRun {
  int32_t row = 0;
  int32_t length = 0;
  int32_t piece = 0;    // Counted from its call's first.
  bool resume = false;  // An earlier call left a state.
  bool finish = false;  // No later call has these rows.
};

// Its pieces do not overlap, and are in the order of their rows, both of Q and of K.
struct Call {
  bool causal = false;
  int32_t most_pieces = 0;   // These three are rounded up coarsely, so that cuDNN needs few plans.
  int32_t most_queries = 0;  // Of a piece.
  int32_t most_keys = 0;
  int32_t first_piece = 0;
  int32_t piece_count = 0;
  int32_t first_run = 0;
  int32_t run_count = 0;  // 0 if no other call has any of its queries, so its results are final.
};

struct CallSchedule {
  std::vector<std::vector<Call>> steps;
  std::vector<Piece> pieces;
  std::vector<MergeRun> runs;  // It begins with `blind_runs` of queries that see no key at all.
  int32_t blind_runs = 0;
  int32_t first_row = 0;  // All the queries lie in `rows` rows from here on.
  int32_t rows = 0;

  bool merges() const { return std::ssize(runs) > blind_runs; }
};

// Whether the problem has only what calls can express: no window, bias, cap, 8 bits or fp32
// output, and equally many query heads for each K/V head.
bool FitsCalls(const AttentionProblem& problem);

CallSchedule CutIntoCalls(const BlockSchedule& schedule, bool causal);

}  // namespace ringattn::kernels::cudnn
