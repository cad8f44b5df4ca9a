#include "ringattn/plan/context_plan.h"

#include <algorithm>
#include <bit>

#include "kernels/arithmetic.h"
#include "kernels/tiles.h"
#include "ringattn/plan/workspace.h"

namespace ringattn::internal {
namespace {

// A kernel wastes part of a tile at the end of each page, so pages are long where they can be.
constexpr int64_t kLongestPage = 2048;
constexpr int64_t kFewestPagesPerRank = 32;

// A kernel gives each processor one head of this many queries at a time.
constexpr int64_t kItemRows = 128;
// More splits would cost more in partial results than a fuller last wave gains.
constexpr int64_t kMostItems = 640;
constexpr int64_t kFewestKeysPerSplit = 512;

int64_t FirstPosition(const ValidSpec& spec) { return spec->kv_lengths[0] - spec->lengths[0]; }

int64_t CountItems(const ValidSpec& spec) {
  return std::max<int64_t>(CeilDiv(spec->lengths[0], kItemRows), 1) * spec->heads;
}

// The last query sees the last key, so only a window's left edge hides a key from all.
RowRun VisibleRows(const ValidSpec& spec, const Paging& paging, int rank) {
  const int64_t hidden = std::max<int64_t>(FirstPosition(spec) - spec.mask().left, 0);
  const int64_t first = paging.RowsOn(rank, hidden);
  return {first, paging.RowsOn(rank, spec->kv_lengths[0]) - first};
}

int64_t MostSplits(const ValidSpec& spec, int64_t keys) {
  return std::max<int64_t>(std::min(kMostItems / CountItems(spec), keys / kFewestKeysPerSplit), 1);
}

// The fewest whose waves of work leave about the least of the processors idle.
int64_t ChooseSplits(const ValidSpec& spec, int64_t keys, int processors) {
  constexpr double kWorthwhile = 1.02;
  const auto busy = [&](int64_t splits) {
    const int64_t items = splits * CountItems(spec);
    return static_cast<double>(items) / static_cast<double>(RoundUp(items, processors));
  };
  int64_t best = 1;
  for (int64_t splits = 2; splits <= MostSplits(spec, keys); ++splits) {
    if (busy(splits) > kWorthwhile * busy(best)) best = splits;
  }
  return best;
}

kernels::BlockSchedule Schedule(const ValidSpec& spec, const Paging& paging, int rank,
                                int64_t splits) {
  const RowRun keys = VisibleRows(spec, paging, rank);
  const auto queries = static_cast<int32_t>(spec->lengths[0]);
  kernels::BlockSchedule schedule = {.queries = {}, .steps = {{}}};
  for (int32_t split = 0; split < splits; ++split) {
    schedule.queries.push_back({.row = split * queries,
                                .length = queries,
                                .position = static_cast<int32_t>(FirstPosition(spec))});
    const int64_t begin = keys.length * split / splits;
    const int64_t end = keys.length * (split + 1) / splits;
    if (begin == end) continue;
    schedule.steps[0].push_back({split, paging.Segments(rank, {keys.row + begin, end - begin})});
  }
  return schedule;
}

}  // namespace

Paging::Paging(int64_t max_tokens, int ranks) : ranks_(ranks), page_(kMaxLength) {
  if (ranks == 1) return;
  const int64_t page =
      std::clamp<int64_t>(max_tokens / (kFewestPagesPerRank * ranks), 1, kLongestPage);
  page_ = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(page)));
}

int64_t Paging::RowsOn(int rank, int64_t tokens) const {
  const int64_t round = page_ * ranks_;
  return tokens / round * page_ + std::clamp<int64_t>(tokens % round - rank * page_, 0, page_);
}

std::vector<kernels::KeySegment> Paging::Segments(int rank, RowRun rows) const {
  std::vector<kernels::KeySegment> segments;
  for (int64_t row = rows.row; row < rows.end(); row += segments.back().length) {
    const int64_t offset = row % page_;
    segments.push_back(
        {.row = static_cast<int32_t>(row),
         .length = static_cast<int32_t>(std::min(page_ - offset, rows.end() - row)),
         .position = static_cast<int32_t>((row / page_ * ranks_ + rank) * page_ + offset)});
  }
  return segments;
}

RowRun QueriesOn(const ValidSpec& spec, int ranks, int rank) {
  const std::vector<TokenRange> shard = ShardOf(spec->lengths, QueryLayout(ranks), rank);
  return shard.empty() ? RowRun{} : RowRun{shard[0].position, shard[0].length};
}

kernels::BlockSchedule SplitKeys(const ValidSpec& spec, const Paging& paging, int rank,
                                 int processors) {
  return Schedule(spec, paging, rank,
                  ChooseSplits(spec, VisibleRows(spec, paging, rank).length, processors));
}

ContextWorkspace DescribeContextWorkspace(const ValidSpec& spec, const HeadFormat& format,
                                          int ranks, int64_t splits) {
  const int64_t queries = spec->lengths[0];
  const auto partials = [&](int64_t& total, int64_t rows, int size) {
    const int64_t lse_bytes = LseBytes(rows, spec->heads);
    return ContextWorkspace::Partials{Carve(total, lse_bytes * size), Carve(total, lse_bytes)};
  };
  ContextWorkspace space;
  space.queries = Carve(space.inbox_bytes, format.QkBytes(queries, spec->heads));
  if (splits > 1) {
    space.query_copies = Carve(space.scratch_bytes, format.QkBytes(splits * queries, spec->heads));
  }
  space.of_splits = partials(space.scratch_bytes, splits * queries, format.v_size);
  if (ranks > 1) {
    space.merged = partials(space.scratch_bytes, queries, spec->v_head_size);
    space.of_ranks = partials(space.inbox_bytes, RoundUp(queries, ranks), spec->v_head_size);
  }
  return space;
}

int64_t ContextExecutorBytes(const ValidSpec& spec, const Paging& paging, int rank,
                             DeviceKind device) {
  const HeadFormat format(spec, device);
  const kernels::AttentionProblem problem = MakeProblem(spec, format, {0, spec->heads});
  const int64_t splits = MostSplits(spec, VisibleRows(spec, paging, rank).length);
  const ContextWorkspace space = DescribeContextWorkspace(spec, format, paging.ranks(), splits);
  // The most splits have the most tiles, and the fewest have the longest blocks.
  return space.inbox_bytes + space.scratch_bytes +
         kernels::KernelWorkspaceBytes(problem, Schedule(spec, paging, rank, splits)) +
         (splits > 1 ? kernels::KernelWorkspaceBytes(problem, Schedule(spec, paging, rank, 1)) : 0);
}

int64_t ContextExchangedBytes(const ValidSpec& spec, int ranks) {
  const int64_t head_bytes =
      spec->head_size * SizeOf(spec->dtype) + (spec->v_head_size + 1) * SizeOf(DType::kF32);
  return (ranks - 1) * spec->lengths[0] * spec->heads * head_bytes;
}

}  // namespace ringattn::internal
