#include "ringattn/plan/context_plan.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "kernels/arithmetic.h"
#include "kernels/tiles.h"
#include "ringattn/plan/workspace.h"

namespace ringattn::internal {
namespace {

using kernels::KeySegment;
using kernels::QuerySegment;

// A kernel wastes part of a tile at the end of each page, so pages are long where they can be.
constexpr int64_t kLongestPage = 2048;
constexpr int64_t kFewestPagesPerRank = 32;

// A kernel gives each processor one head of this many queries at a time.
constexpr int64_t kItemRows = 128;
// More splits would cost more in partial results than a fuller last wave gains.
constexpr int64_t kMostItems = 640;
constexpr int64_t kFewestKeysPerSplit = 512;

// Zigzag order balances long followers, but would only cut short ones into more segments.
constexpr int64_t kFewestZigzagRows = 2 * kItemRows;

int64_t CountItems(const ValidSpec& spec, const ContextPlan& plan) {
  int64_t tiles = 0;
  for (const QuerySegment& segment : plan.segments) tiles += CeilDiv(segment.length, kItemRows);
  return std::max<int64_t>(tiles, 1) * spec->heads;
}

int64_t CountKeys(std::span<const KeySegment> keys) {
  return keys.empty() ? 0 : keys.back().row + keys.back().length - keys.front().row;
}

int64_t MostSplits(const ValidSpec& spec, const ContextPlan& plan) {
  return std::max<int64_t>(
      std::min(kMostItems / CountItems(spec, plan), CountKeys(plan.keys) / kFewestKeysPerSplit), 1);
}

// The fewest whose waves of work leave about the least of the processors idle.
int64_t ChooseSplits(const ValidSpec& spec, const ContextPlan& plan, int processors) {
  constexpr double kWorthwhile = 1.02;
  const auto busy = [one = CountItems(spec, plan), processors](int64_t splits) {
    const int64_t items = splits * one;
    return static_cast<double>(items) / static_cast<double>(RoundUp(items, processors));
  };
  int64_t best = 1;
  for (int64_t splits = MostSplits(spec, plan), tried = 2; tried <= splits; ++tried) {
    if (busy(tried) > kWorthwhile * busy(best)) best = tried;
  }
  return best;
}

// The part of `keys` whose `field` is from `begin` up to `end`.
std::vector<KeySegment> Clip(std::span<const KeySegment> keys, int32_t KeySegment::*field,
                             int64_t begin, int64_t end) {
  std::vector<KeySegment> clipped;
  for (const KeySegment& run : keys) {
    const auto skip = static_cast<int32_t>(std::clamp<int64_t>(begin - run.*field, 0, run.length));
    const auto stop = static_cast<int32_t>(std::clamp<int64_t>(end - run.*field, 0, run.length));
    if (skip < stop) clipped.push_back({run.row + skip, stop - skip, run.position + skip});
  }
  return clipped;
}

kernels::BlockSchedule Schedule(const ContextPlan& plan, int64_t splits) {
  const int64_t first = plan.keys.empty() ? 0 : plan.keys.front().row;
  const int64_t count = CountKeys(plan.keys);
  kernels::BlockSchedule schedule = {.queries = {}, .steps = {{}}};
  for (int64_t split = 0; split < splits; ++split) {
    const std::vector<KeySegment> keys =
        Clip(plan.keys, &KeySegment::row, first + count * split / splits,
             first + count * (split + 1) / splits);
    for (QuerySegment segment : plan.segments) {
      if (!keys.empty()) {
        schedule.steps[0].push_back({static_cast<int32_t>(schedule.queries.size()), keys});
      }
      segment.row += static_cast<int32_t>(split * plan.query_rows());
      schedule.queries.push_back(segment);
    }
  }
  return schedule;
}

// `ranges` count their positions from `origin`.
std::vector<KeySegment> AsKeys(std::span<const TokenRange> ranges, int64_t origin) {
  std::vector<KeySegment> keys;
  for (const TokenRange& range : ranges) {
    keys.push_back({static_cast<int32_t>(range.row), static_cast<int32_t>(range.length),
                    static_cast<int32_t>(origin + range.position)});
  }
  return keys;
}

// Each of the segments against the keys of its own sequence in `shard`.
kernels::BlockSchedule ScheduleBrought(const std::vector<QuerySegment>& segments,
                                       std::span<const TokenRange> shard, int64_t position,
                                       kernels::Mask mask) {
  kernels::BlockSchedule schedule = {.queries = segments, .steps = {{}}};
  for (int32_t index = 0; index < std::ssize(segments); ++index) {
    const QuerySegment& queries = segments[index];
    const std::span own(
        std::ranges::lower_bound(shard, queries.sequence, {}, &TokenRange::sequence),
        std::ranges::upper_bound(shard, queries.sequence, {}, &TokenRange::sequence));
    std::vector<KeySegment> keys =
        Clip(AsKeys(own, position), &KeySegment::position, queries.position - mask.left,
             queries.position + queries.length);
    if (!keys.empty()) schedule.steps[0].push_back({index, std::move(keys)});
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

ContextPlan PlanContext(const ValidSpec& spec, const Paging& paging, int rank) {
  const int64_t position = spec->kv_lengths[0] - spec->lengths[0];
  // The last query sees the last key, so only a window's left edge hides a key from all.
  const int64_t first = paging.RowsOn(rank, std::max<int64_t>(position - spec.mask().left, 0));
  ContextPlan plan = {
      .rank = rank,
      .segments = {{.length = static_cast<int32_t>(spec->lengths[0]),
                    .position = static_cast<int32_t>(position)}},
      .keys = paging.Segments(rank, {first, paging.RowsOn(rank, spec->kv_lengths[0]) - first})};
  for (int peer = 0; peer < paging.ranks(); ++peer) {
    plan.queries.push_back(
        {peer == 0 ? 0 : plan.query_rows(), QueriesOn(spec, paging.ranks(), peer).length});
  }
  return plan;
}

Layout FollowerLayout(std::span<const int64_t> lengths, int ranks) {
  Layout layout = QueryLayout(ranks);
  if (std::ranges::max(lengths) >= kFewestZigzagRows * ranks) layout.order = TokenOrder::kZigzag;
  return layout;
}

std::vector<TokenRange> KeptKeys(std::span<const TokenRange> shard, int64_t tokens,
                                 kernels::Mask mask) {
  std::vector<TokenRange> kept;
  for (const KeySegment& keys :
       Clip(AsKeys(shard, 0), &KeySegment::position, tokens - 1 - mask.left, tokens)) {
    kept.push_back({.position = keys.position, .length = keys.length, .row = CountRows(kept)});
  }
  return kept;
}

ContextPlan PlanFollowers(const ValidSpec& spec, int64_t position, std::span<const TokenRange> kept,
                          int ranks, int rank) {
  const kernels::Mask mask = spec.mask();
  const Layout layout = FollowerLayout(spec->lengths, ranks);
  ContextPlan plan = {
      .rank = rank,
      .keys = Clip(AsKeys(kept, 0), &KeySegment::position, position - mask.left, position)};
  for (int peer = 0; peer < ranks; ++peer) {
    const std::vector<TokenRange> shard = ShardOf(spec->lengths, layout, peer);
    plan.queries.push_back({peer == 0 ? 0 : plan.query_rows(), CountRows(shard)});
    for (const TokenRange& range : shard) {
      plan.segments.push_back({.row = static_cast<int32_t>(plan.queries.back().row + range.row),
                               .length = static_cast<int32_t>(range.length),
                               .index = static_cast<int32_t>(range.position),
                               .position = static_cast<int32_t>(position + range.position),
                               .sequence = static_cast<int32_t>(range.sequence)});
    }
  }
  plan.brought =
      ScheduleBrought(plan.segments, ShardOf(spec->lengths, layout, rank), position, mask);
  // Where every query sees the whole prefix alike, they pass for one sequence, and so fill tiles.
  const bool biased = !spec->alibi_slopes.empty() || spec->bucketed_bias;
  if (!biased && position + plan.query_rows() <= mask.left) {
    plan.segments = {{.length = static_cast<int32_t>(plan.query_rows()),
                      .position = static_cast<int32_t>(position)}};
  }
  return plan;
}

kernels::BlockSchedule SplitKeys(const ValidSpec& spec, const ContextPlan& plan, int processors) {
  return Schedule(plan, ChooseSplits(spec, plan, processors));
}

ContextWorkspace DescribeContextWorkspace(const ValidSpec& spec, const HeadFormat& format,
                                          const ContextPlan& plan, int64_t splits) {
  const int64_t queries = plan.query_rows();
  const auto partials = [&](int64_t& total, int64_t rows, int size) {
    const int64_t lse_bytes = LseBytes(rows, spec->heads);
    return ContextWorkspace::Partials{Carve(total, lse_bytes * size), Carve(total, lse_bytes)};
  };
  ContextWorkspace space;
  space.queries = Carve(space.inbox_bytes, format.QkBytes(queries, spec->heads));
  if (splits > 1) {
    space.query_copies = Carve(space.scratch_bytes, format.QkBytes(splits * queries, spec->heads));
  }
  if (plan.brought) {
    const int64_t rows = std::max<int64_t>(plan.queries[plan.rank].length, 1);
    space.brought_k = Carve(space.scratch_bytes, format.QkBytes(rows, spec->kv_heads));
    space.brought_v = Carve(space.scratch_bytes, format.VBytes(rows, spec->kv_heads));
  }
  const int64_t parts = splits + (plan.brought ? 1 : 0);
  space.of_splits = partials(space.scratch_bytes, parts * queries, format.v_size);
  if (plan.ranks() > 1) {
    const int64_t most = std::ranges::max(plan.queries, {}, &RowRun::length).length;
    space.merged = partials(space.scratch_bytes, queries, spec->v_head_size);
    space.of_ranks = partials(space.inbox_bytes, plan.ranks() * most, spec->v_head_size);
  }
  return space;
}

int64_t ContextExecutorBytes(const ValidSpec& spec, const ContextPlan& plan, DeviceKind device) {
  const HeadFormat format(spec, device);
  const kernels::AttentionProblem problem = MakePartialProblem(spec, format);
  const int64_t splits = MostSplits(spec, plan);
  const ContextWorkspace space = DescribeContextWorkspace(spec, format, plan, splits);
  // The most splits have the most tiles, and the fewest have the longest blocks.
  return space.inbox_bytes + space.scratch_bytes +
         kernels::KernelWorkspaceBytes(problem, Schedule(plan, splits)) +
         (splits > 1 ? kernels::KernelWorkspaceBytes(problem, Schedule(plan, 1)) : 0) +
         (plan.brought ? kernels::KernelWorkspaceBytes(problem, *plan.brought) : 0);
}

kernels::AttentionProblem MakePartialProblem(const ValidSpec& spec, const HeadFormat& format) {
  kernels::AttentionProblem problem = MakeProblem(spec, format, {0, spec->heads});
  problem.f32_out = true;
  return problem;
}

int64_t ContextExchangedBytes(const ValidSpec& spec, int ranks) {
  const int64_t head_bytes =
      spec->head_size * SizeOf(spec->dtype) + (spec->v_head_size + 1) * SizeOf(DType::kF32);
  const int64_t queries = std::reduce(spec->lengths.begin(), spec->lengths.end());
  return (ranks - 1) * queries * spec->heads * head_bytes;
}

}  // namespace ringattn::internal
