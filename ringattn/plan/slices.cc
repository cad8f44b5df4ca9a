#include "ringattn/plan/slices.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "kernels/arithmetic.h"
#include "ringattn/plan/kept_blocks.h"
#include "ringattn/plan/plan.h"

namespace ringattn::internal {
namespace {

using kernels::Block;
using kernels::QuerySegment;

struct Masks {
  kernels::Mask window;
  const KeptBlocks* kept;

  double PairsOf(const QuerySegment& queries, const Block& block) const {
    double pairs = 0;
    for (const kernels::KeySegment& keys : block.keys) {
      const RowRun run = {keys.position, keys.length};
      pairs += kept != nullptr ? kept->BlockPairs(queries, run)
                               : VisiblePairs(window, {queries.position, queries.length}, run);
    }
    return pairs;
  }
};

// Appends the pieces of each query segment, and gives the index of each one's first.
std::vector<int> CutQueries(const kernels::BlockSchedule& schedule, const Masks& masks,
                            const SliceSize& size, std::vector<QuerySegment>& pieces) {
  std::vector<double> most_pairs(schedule.queries.size());
  for (const std::vector<Block>& step : schedule.steps) {
    for (const Block& block : step) {
      most_pairs[block.queries] = std::max(most_pairs[block.queries],
                                           masks.PairsOf(schedule.queries[block.queries], block));
    }
  }
  std::vector<int> firsts = {0};
  for (size_t index = 0; index < schedule.queries.size(); ++index) {
    QuerySegment rest = schedule.queries[index];
    const double share = size.pairs / std::max(most_pairs[index], size.pairs);
    const int64_t rows = RoundUp(
        std::max(static_cast<int64_t>(share * rest.length), size.least_rows), size.row_multiple);
    for (; rest.length >= 2 * rows; rest = rest.From(pieces.back().length)) {
      pieces.push_back(rest);
      pieces.back().length = static_cast<int32_t>(rows);
    }
    pieces.push_back(rest);
    firsts.push_back(static_cast<int>(pieces.size()));
  }
  return firsts;
}

}  // namespace

// A slice ends with processors that wait for the last tiles, which costs each at most one tile's
// time. On a GPU, 50 tiles for each keep that under 2%. Its tiles have up to 192 rows, or twice as
// many for a pair of processors.
SliceSize SliceSizeFor(const kernels::DeviceInfo& device, const kernels::AttentionProblem& problem,
                       double flops) {
  const bool cpu = device.kind == DeviceKind::kCpu;
  const int64_t rows_per_processor = cpu ? 4 * 256 : 50 * 192;
  return {.pairs = flops / FlopsPerPair(problem),
          .least_rows = CeilDiv(rows_per_processor * std::max(device.processors, 1), problem.heads),
          .row_multiple = cpu ? 256 : 768};
}

double FlopsPerPair(const kernels::AttentionProblem& problem) {
  return 2.0 * problem.heads * (problem.head_size + problem.v_head_size);
}

SlicedSchedule CutIntoSlices(const kernels::BlockSchedule& schedule, const kernels::Mask& mask,
                             const SliceSize& size, const KeptBlocks* kept) {
  const Masks masks = {mask, kept};
  SlicedSchedule result = {.step_starts = {0}};
  const std::vector<int> firsts = CutQueries(schedule, masks, size, result.schedule.queries);
  std::vector<std::vector<Block>>& slices = result.schedule.steps;
  for (const std::vector<Block>& step : schedule.steps) {
    std::vector<Block> blocks;
    double pairs = 0;
    int64_t rows = 0;
    const auto close = [&] {
      slices.push_back(std::exchange(blocks, {}));
      result.pairs.push_back(std::exchange(pairs, 0));
      rows = 0;
    };
    for (const Block& block : step) {
      for (int piece = firsts[block.queries]; piece < firsts[block.queries + 1]; ++piece) {
        blocks.push_back({piece, block.keys});
        pairs += masks.PairsOf(result.schedule.queries[piece], block);
        rows += result.schedule.queries[piece].length;
        if (pairs >= size.pairs && rows >= size.least_rows) close();
      }
    }
    if (std::ssize(slices) == result.step_starts.back()) close();
    // What is left is too little for a slice of its own.
    std::ranges::move(blocks, std::back_inserter(slices.back()));
    result.pairs.back() += pairs;
    result.step_starts.push_back(static_cast<int>(slices.size()));
  }
  return result;
}

}  // namespace ringattn::internal
