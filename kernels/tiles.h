// Cuts a block schedule into the query tiles that a kernel works on.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/block_attention.h"

namespace ringattn::kernels {

// Tensor cores round their sums towards 0, which shows after many keys. So the hopper kernel starts
// a new sum after about this many, and adds the sums in fp32. It is a multiple of every key tile.
inline constexpr int32_t kLongestSum = 34'560;

// Under a block mask, a GPU keeps or skips squares of up to this many queries and keys.
inline constexpr int32_t kSparseTile = 128;

// Up to `tile_rows` queries of one segment, at one step. Plain data, which a GPU reads as it is.
struct Tile {
  QuerySegment queries;
  int32_t first_span = 0;  // Its keys, in TileSchedule::spans: those that some of its queries see.
  int32_t span_count = 0;
  int32_t slot = 0;     // Where its running state lives, if it resumes or does not finish.
  bool resume = false;  // An earlier step left a state.
  bool finish = false;  // No later step has work for it.
};

struct TileSchedule {
  std::vector<Tile> tiles;  // Step by step, and within a step those with most keys first.
  std::vector<KeySegment> spans;
  std::vector<int32_t> step_starts;  // Step s has tiles [step_starts[s], step_starts[s + 1]).
  int32_t slots = 0;
};

// A tile appears only in the steps where it sees a key. One that sees none appears in step 0.
TileSchedule CutIntoTiles(const BlockSchedule& schedule, const Mask& mask, int tile_rows);

// The same under a block mask, whose values are not known yet. A tile or a span that starts inside
// a block ends with it, so each run of 64 of a tile's queries is in one block. Spans have at most
// `span_keys` keys, and tiles share them. In 8 bits, each span is a page from its start.
TileSchedule CutAtBlocks(const BlockSchedule& schedule, const AttentionProblem& problem,
                         int tile_rows, int span_keys);

int64_t CountKeys(const Tile& tile, const std::vector<KeySegment>& spans);

// Cuts every span into spans of at most kLongestSum keys.
void CutLongSpans(TileSchedule& schedule);

// An upper bound on the device memory that any kernel allocates for this work.
int64_t KernelWorkspaceBytes(const AttentionProblem& problem, const BlockSchedule& schedule);

}  // namespace ringattn::kernels
