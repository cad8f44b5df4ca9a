#include "kernels/tiles.h"

#include <algorithm>

#include "kernels/arithmetic.h"
#include "kernels/unfused/scratch.h"

namespace ringattn::kernels {
namespace {

QuerySegment TileOf(const QuerySegment& segment, int32_t offset, int tile_rows) {
  QuerySegment tile = segment.From(offset);
  tile.length = std::min(tile_rows, tile.length);
  return tile;
}

// Appends the parts of `keys` that some query sees. Neighbours are joined, to fill key tiles.
void AppendVisible(const std::vector<KeySegment>& keys, const Mask& mask, Tile& tile,
                   std::vector<KeySegment>& spans) {
  const int64_t lowest = int64_t{tile.queries.position} - mask.left;
  const int64_t beyond = int64_t{tile.queries.position} + tile.queries.length + mask.right;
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

}  // namespace

int64_t CountKeys(const Tile& tile, const std::vector<KeySegment>& spans) {
  int64_t keys = 0;
  for (int i = 0; i < tile.span_count; ++i) keys += spans[tile.first_span + i].length;
  return keys;
}

TileSchedule CutIntoTiles(const BlockSchedule& schedule, const Mask& mask, int tile_rows) {
  struct LastVisit {
    int step = -1;
    size_t index = 0;
  };
  std::vector<std::vector<LastVisit>> visits;
  visits.reserve(schedule.queries.size());
  for (const QuerySegment& segment : schedule.queries) {
    visits.emplace_back(CeilDiv(segment.length, tile_rows));
  }

  TileSchedule result;
  std::vector<std::vector<Tile>> steps(std::max<size_t>(schedule.steps.size(), 1));
  for (size_t step = 0; step < schedule.steps.size(); ++step) {
    for (const Block& block : schedule.steps[step]) {
      const QuerySegment& segment = schedule.queries[block.queries];
      for (int32_t offset = 0; offset < segment.length; offset += tile_rows) {
        Tile tile{.queries = TileOf(segment, offset, tile_rows), .finish = true};
        AppendVisible(block.keys, mask, tile, result.spans);
        if (tile.span_count == 0) continue;
        LastVisit& last = visits[block.queries][offset / tile_rows];
        if (last.step >= 0) {
          Tile& earlier = steps[last.step][last.index];
          if (!earlier.resume) earlier.slot = result.slots++;
          earlier.finish = false;
          tile.resume = true;
          tile.slot = earlier.slot;
        }
        last = {static_cast<int>(step), steps[step].size()};
        steps[step].push_back(tile);
      }
    }
  }
  for (size_t i = 0; i < visits.size(); ++i) {
    for (int32_t t = 0; t < std::ssize(visits[i]); ++t) {
      if (visits[i][t].step >= 0) continue;
      steps[0].push_back(
          {.queries = TileOf(schedule.queries[i], t * tile_rows, tile_rows), .finish = true});
    }
  }

  result.step_starts = {0};
  for (std::vector<Tile>& tiles : steps) {
    std::stable_sort(tiles.begin(), tiles.end(), [&](const Tile& a, const Tile& b) {
      return CountKeys(a, result.spans) > CountKeys(b, result.spans);
    });
    result.tiles.insert(result.tiles.end(), tiles.begin(), tiles.end());
    result.step_starts.push_back(static_cast<int32_t>(result.tiles.size()));
  }
  return result;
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
      if (keys > kLongestSum) block_state_rows = kMostProcessors * kMostTileRows / 2;
    }
  }
  const int64_t size = std::max(problem.head_size, problem.v_head_size);
  const int64_t tile_size = size > 128 ? 256 : RoundUp(size, 64);
  const int64_t rows = (has_state ? state_rows * problem.heads : 0) +
                       std::min(block_state_rows, state_rows * problem.heads);
  return bytes + rows * (tile_size + kStatisticsPerRow) * int64_t{sizeof(float)};
}

}  // namespace ringattn::kernels
