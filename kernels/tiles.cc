#include "kernels/tiles.h"

#include <algorithm>
#include <functional>

#include "kernels/arithmetic.h"
#include "kernels/unfused/scratch.h"

namespace ringattn::kernels {
namespace {

// How many tokens from `position` on make one run, of up to `most`.
int32_t RunFrom(int32_t position, int32_t block_size, int32_t most) {
  const int32_t into = position % block_size;
  return into == 0 ? most : std::min(most, block_size - into);
}

// The positions of the keys that some of a tile's queries see.
struct Reach {
  Reach(const QuerySegment& queries, const Mask& mask)
      : lowest(int64_t{queries.position} - mask.left),
        beyond(int64_t{queries.position} + queries.length + mask.right) {}

  int64_t lowest;
  int64_t beyond;
};

// Appends the parts of `keys` that some query sees. Neighbours are joined, to fill key tiles.
void AppendVisible(const std::vector<KeySegment>& keys, const Mask& mask, Tile& tile,
                   std::vector<KeySegment>& spans) {
  const auto [lowest, beyond] = Reach(tile.queries, mask);
  tile.first_span = static_cast<int32_t>(spans.size());
  for (const KeySegment& segment : keys) {
    const int64_t begin = std::max<int64_t>(segment.position, lowest);
    const int64_t end = std::min<int64_t>(segment.position + segment.length, beyond);
    if (begin >= end) continue;
    const KeySegment span{.row = static_cast<int32_t>(segment.row + begin - segment.position),
                          .length = static_cast<int32_t>(end - begin),
                          .position = static_cast<int32_t>(begin)};
    if (tile.span_count > 0 && spans.back().row + spans.back().length == span.row &&
        spans.back().position + spans.back().length == span.position) {
      spans.back().length += span.length;
    } else {
      spans.push_back(span);
      ++tile.span_count;
    }
  }
}

// Appends all of `keys` in order of position, as CutAtBlocks describes. What a page adds to a
// segment was left out of it because a mask hides it.
void AppendPieces(std::vector<KeySegment> keys, const AttentionProblem& problem, int span_keys,
                  std::vector<KeySegment>& spans) {
  std::ranges::sort(keys, {}, &KeySegment::position);
  const size_t first = spans.size();
  for (const KeySegment& segment : keys) {
    if (segment.length == 0) continue;
    int32_t at = problem.quantized ? -(segment.row % kPageKeys) : 0;
    if (spans.size() > first && spans.back().row == segment.row + at) spans.pop_back();
    for (; at < segment.length; at += spans.back().length) {
      const int32_t position = segment.position + at;
      const int32_t most =
          problem.quantized ? kPageKeys : RunFrom(position, problem.block_mask.size, span_keys);
      spans.push_back({segment.row + at, std::min(most, segment.length - at), position});
    }
  }
}

// For each block, find_spans(block, tiles, spans) gives the tiles of its queries their spans.
template <typename FindSpans>
TileSchedule Cut(const BlockSchedule& schedule, int tile_rows, int block_size,
                 FindSpans find_spans) {
  struct Visits {
    QuerySegment queries;
    int last_step = -1;
    size_t last_index = 0;
  };
  std::vector<std::vector<Visits>> segments(schedule.queries.size());
  for (size_t i = 0; i < segments.size(); ++i) {
    for (QuerySegment rest = schedule.queries[i]; rest.length > 0;) {
      QuerySegment& queries = segments[i].emplace_back(Visits{rest}).queries;
      queries.length = std::min(rest.length, RunFrom(rest.index, block_size, tile_rows));
      rest = rest.From(queries.length);
    }
  }

  TileSchedule result;
  std::vector<std::vector<Tile>> steps(std::max<size_t>(schedule.steps.size(), 1));
  std::vector<Tile> tiles;
  for (size_t step = 0; step < schedule.steps.size(); ++step) {
    for (const Block& block : schedule.steps[step]) {
      std::vector<Visits>& segment = segments[block.queries];
      tiles.clear();
      for (const Visits& each : segment) tiles.push_back({.queries = each.queries, .finish = true});
      find_spans(block, tiles, result.spans);
      for (size_t i = 0; i < tiles.size(); ++i) {
        Tile& tile = tiles[i];
        if (tile.span_count == 0) continue;
        Visits& visits = segment[i];
        if (visits.last_step >= 0) {
          Tile& earlier = steps[visits.last_step][visits.last_index];
          if (!earlier.resume) earlier.slot = result.slots++;
          earlier.finish = false;
          tile.resume = true;
          tile.slot = earlier.slot;
        }
        visits.last_step = static_cast<int>(step);
        visits.last_index = steps[step].size();
        steps[step].push_back(tile);
      }
    }
  }
  for (const std::vector<Visits>& segment : segments) {
    for (const Visits& visits : segment) {
      if (visits.last_step < 0) steps[0].push_back({.queries = visits.queries, .finish = true});
    }
  }

  std::vector<int64_t> keys_before = {0};
  for (const KeySegment& span : result.spans)
    keys_before.push_back(keys_before.back() + span.length);
  result.step_starts = {0};
  for (std::vector<Tile>& step : steps) {
    std::ranges::stable_sort(step, std::greater(), [&](const Tile& tile) {
      return keys_before[tile.first_span + tile.span_count] - keys_before[tile.first_span];
    });
    result.tiles.insert(result.tiles.end(), step.begin(), step.end());
    result.step_starts.push_back(static_cast<int32_t>(result.tiles.size()));
  }
  return result;
}

// What a block mask adds on a GPU: the shorter spans, and one step's lists of those that it keeps.
int64_t SparseBytes(const AttentionProblem& problem, const BlockSchedule& schedule) {
  constexpr int64_t kBytesPerItem = 32;
  const bool low_tiles = std::max(problem.head_size, problem.v_head_size) > 128;
  const auto tiles_of = [&](const QuerySegment& segment) {
    return CeilDiv(segment.length, low_tiles ? kSparseTile / 2 : kSparseTile) + int64_t{1};
  };
  int64_t bytes = 0;
  for (const QuerySegment& segment : schedule.queries) {
    bytes += tiles_of(segment) * problem.heads * kBytesPerItem + int64_t{sizeof(Tile)};
  }
  int64_t most_entries = 0;
  for (const std::vector<Block>& step : schedule.steps) {
    int64_t entries = 0;
    for (const Block& block : step) {
      int64_t spans = 0;
      for (const KeySegment& keys : block.keys) spans += CeilDiv(keys.length, kSparseTile) + 1;
      const int64_t tiles = tiles_of(schedule.queries[block.queries]);
      entries += tiles * spans;
      bytes += spans * int64_t{sizeof(KeySegment)} + tiles * int64_t{sizeof(Tile)};
    }
    most_entries = std::max(most_entries, entries);
  }
  const int64_t lists = problem.block_mask.heads == 1 ? 1 : problem.heads;
  return bytes + most_entries * lists * int64_t{sizeof(uint32_t)};
}

}  // namespace

int64_t CountKeys(const Tile& tile, const std::vector<KeySegment>& spans) {
  int64_t keys = 0;
  for (int i = 0; i < tile.span_count; ++i) keys += spans[tile.first_span + i].length;
  return keys;
}

TileSchedule CutIntoTiles(const BlockSchedule& schedule, const Mask& mask, int tile_rows) {
  return Cut(schedule, tile_rows, 1,
             [&](const Block& block, std::vector<Tile>& tiles, std::vector<KeySegment>& spans) {
               for (Tile& tile : tiles) AppendVisible(block.keys, mask, tile, spans);
             });
}

TileSchedule CutAtBlocks(const BlockSchedule& schedule, const AttentionProblem& problem,
                         int tile_rows, int span_keys) {
  const auto find_spans = [&](const Block& block, std::vector<Tile>& tiles,
                              std::vector<KeySegment>& spans) {
    const auto first = std::ssize(spans);
    AppendPieces(block.keys, problem, span_keys, spans);
    for (Tile& tile : tiles) {
      const Reach reach(tile.queries, problem.mask);
      const auto begin = std::partition_point(
          spans.begin() + first, spans.end(),
          [&](const KeySegment& span) { return span.position + span.length <= reach.lowest; });
      const auto end = std::partition_point(
          begin, spans.end(), [&](const KeySegment& span) { return span.position < reach.beyond; });
      tile.first_span = static_cast<int32_t>(begin - spans.begin());
      tile.span_count = static_cast<int32_t>(end - begin);
    }
  };
  return Cut(schedule, tile_rows, problem.block_mask.size, find_spans);
}

void CutLongSpans(TileSchedule& schedule) {
  std::vector<KeySegment> spans;
  spans.reserve(schedule.spans.size());
  for (Tile& tile : schedule.tiles) {
    const auto first = static_cast<int32_t>(spans.size());
    for (int32_t i = 0; i < tile.span_count; ++i) {
      const KeySegment& span = schedule.spans[tile.first_span + i];
      for (int32_t at = 0; at < span.length; at += kLongestSum) {
        spans.push_back(
            {span.row + at, std::min(span.length - at, kLongestSum), span.position + at});
      }
    }
    tile.first_span = first;
    tile.span_count = static_cast<int32_t>(spans.size()) - first;
  }
  schedule.spans = std::move(spans);
}

int64_t KernelWorkspaceBytes(const AttentionProblem& problem, const BlockSchedule& schedule) {
  constexpr int64_t kFewestTileRows = 64;
  constexpr int64_t kMostTileRows = 384;    // For a pair of processors.
  constexpr int64_t kMostProcessors = 144;  // Of a Hopper GPU.
  constexpr int64_t kStatisticsPerRow = 8;
  constexpr int64_t kSmallBuffers = 1 << 20;

  int64_t bytes = kSmallBuffers + std::ssize(problem.bias.table) * int64_t{sizeof(float)};
  bytes += unfused::DescribeScratch(problem, schedule).bytes();
  const bool sparse = problem.block_mask.size > 0;
  if (sparse) bytes += SparseBytes(problem, schedule);
  int64_t state_rows = 0;
  for (const QuerySegment& segment : schedule.queries) {
    state_rows += segment.length + kMostTileRows;
    bytes += CeilDiv(segment.length, kFewestTileRows) * int64_t{sizeof(Tile)};
  }
  // The cudnn kernel always keeps statistics, and needs a state between a block's segments too.
  bytes += state_rows * problem.heads * int64_t{sizeof(float)};
  int64_t block_state_rows = 0;
  bool has_state = schedule.steps.size() > 1;
  for (const std::vector<Block>& step : schedule.steps) {
    for (const Block& block : step) {
      has_state = has_state || (block.keys.size() > 1 && !problem.f32_out);
      int64_t keys = 0;
      for (const KeySegment& segment : block.keys) keys += segment.length;
      const int64_t spans = std::ssize(block.keys) + keys / kLongestSum;
      bytes += CeilDiv(schedule.queries[block.queries].length, kFewestTileRows) *
               (int64_t{sizeof(Tile)} + spans * int64_t{sizeof(KeySegment)});
      const int64_t padding = sparse ? 2 * kSparseTile * std::ssize(block.keys) : 0;
      if (keys + padding > kLongestSum) block_state_rows = kMostProcessors * kMostTileRows / 2;
    }
  }
  const int64_t size = std::max(problem.head_size, problem.v_head_size);
  const int64_t tile_size = size > 128 ? 256 : RoundUp(size, 64);
  const int64_t rows = (has_state ? state_rows * problem.heads : 0) +
                       std::min(block_state_rows, state_rows * problem.heads);
  return bytes + rows * (tile_size + kStatisticsPerRow) * int64_t{sizeof(float)};
}

}  // namespace ringattn::kernels
