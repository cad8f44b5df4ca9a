#include "ringattn/plan/plan.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/arithmetic.h"
#include "ringattn/plan/kept_blocks.h"

namespace ringattn::internal {
namespace {

// Forwarding a gap this short costs less than the message that would be needed to leave it out.
constexpr int64_t kForwardedGap = 32;
// How many more messages a block mask may cut a transfer into than its owner has ranges of keys.
constexpr size_t kMostExtraRuns = 16;
// Fetching uses links between all positions, and not only neighbours. It must save so much.
constexpr double kMostFetchedShare = 0.75;

int64_t PageRows(const ValidSpec& spec) { return spec->sage ? kernels::kPageKeys : 1; }

int64_t CountTokens(std::span<const TokenRange> ranges) {
  int64_t tokens = 0;
  for (const TokenRange& range : ranges) tokens += range.length;
  return tokens;
}

// Some rows of an owner's shard, and where they lie once packed end to end in a buffer.
class RowSet {
 public:
  RowSet() = default;

  // The union of `runs`, and of the gaps between them of up to `gap` rows.
  RowSet(std::vector<RowRun> runs, int64_t gap) {
    std::sort(runs.begin(), runs.end(), [](RowRun a, RowRun b) { return a.row < b.row; });
    for (const RowRun& run : runs) {
      if (!runs_.empty() && run.row <= runs_.back().end() + gap) {
        runs_.back().length = std::max(runs_.back().end(), run.end()) - runs_.back().row;
      } else if (run.length > 0) {
        packed_rows_.push_back(rows());
        runs_.push_back(run);
      }
    }
  }

  const std::vector<RowRun>& runs() const { return runs_; }
  int64_t rows() const { return runs_.empty() ? 0 : packed_rows_.back() + runs_.back().length; }

  // With its smallest gaps filled, so that it has at most `most` runs.
  RowSet Coarsened(size_t most) && {
    if (runs_.size() <= most) return std::move(*this);
    std::vector<RowRun> gaps;
    for (size_t i = 1; i < runs_.size(); ++i) {
      gaps.push_back({runs_[i - 1].end(), runs_[i].row - runs_[i - 1].end()});
    }
    std::ranges::stable_sort(gaps, {}, &RowRun::length);
    gaps.resize(runs_.size() - most);
    gaps.insert(gaps.end(), runs_.begin(), runs_.end());
    return {std::move(gaps), 0};
  }

  // `row` is in the set.
  int64_t PackedRow(int64_t row) const {
    const auto run = std::partition_point(runs_.begin(), runs_.end(),
                                          [&](RowRun other) { return other.end() <= row; });
    return packed_rows_[run - runs_.begin()] + row - run->row;
  }

 private:
  std::vector<RowRun> runs_;
  std::vector<int64_t> packed_rows_;
};

// Every position's shards, and whose rows each holds at each shift.
class Ring {
 public:
  Ring(const ValidSpec& spec, const Layout& layout)
      : spec_(spec),
        kept_(spec.kept_blocks().get()),
        size_(layout.mesh.ring_size),
        direct_(spec->window.has_value()),
        seen_(size_) {
    for (int position = 0; position < size_; ++position) {
      queries_.push_back(PositionShard(spec, Side::kQuery, layout, position));
      keys_.push_back(StoredKeys(spec, layout, position));
      if (kept_ == nullptr) continue;
      for (const TokenRange& range : queries_.back()) {
        seen_[position].push_back(
            kept_->SeenKeys(SegmentOf(spec, range), spec->kv_lengths[range.sequence]));
      }
    }
    held_ = FindHeldRows(direct_);
    if (kept_ == nullptr || direct_) return;
    Holdings fetched = FindHeldRows(/*direct=*/true);
    direct_ = MovedRows(fetched) < kMostFetchedShare * MovedRows(held_);
    if (direct_) held_ = std::move(fetched);
  }

  int size() const { return size_; }
  bool direct() const { return direct_; }
  int Wrap(int position) const { return (position + size_) % size_; }
  const std::vector<TokenRange>& queries(int position) const { return queries_[position]; }
  const std::vector<TokenRange>& keys(int position) const { return keys_[position]; }

  // The rows of `owner` that position owner + shift holds.
  const RowSet& held(int owner, int shift) const { return held_[owner][shift]; }
  int64_t moved_rows() const { return MovedRows(held_); }

  // Calls visit(index of a query range, the part of a key range within its window), in order.
  template <typename Visit>
  void ForEachInWindow(int viewer, int owner, Visit visit) const {
    const kernels::Mask mask = spec_.mask();
    auto first = keys_[owner].begin();
    const auto last = keys_[owner].end();
    for (int index = 0; index < std::ssize(queries_[viewer]); ++index) {
      const kernels::QuerySegment queries = SegmentOf(spec_, queries_[viewer][index]);
      const int64_t position = queries.position;
      while (first != last && first->sequence < queries.sequence) ++first;
      for (auto keys = first; keys != last && keys->sequence == queries.sequence; ++keys) {
        int64_t begin = std::max(keys->position, position - mask.left);
        const int64_t end =
            std::min(keys->position + keys->length, position + queries.length + mask.right);
        if (begin >= end) continue;
        if (spec_->block_mask)
          begin = std::max(keys->position, begin - begin % kMaskedRunAlignment);
        visit(index, Within(*keys, {begin, end - begin}));
      }
    }
  }

  // Calls visit(each part of those keys that the block mask does not hide from the whole range).
  template <typename Visit>
  void ForEachSeen(int viewer, int index, const TokenRange& keys, Visit visit) const {
    if (kept_ == nullptr) return visit(keys);
    for (const RowRun& run : SeenAmong(viewer, index, keys)) visit(Within(keys, run));
  }

  double Pairs(int viewer, int index, const TokenRange& keys) const {
    const kernels::QuerySegment queries = SegmentOf(spec_, queries_[viewer][index]);
    const RowRun run = {keys.position, keys.length};
    if (kept_ == nullptr)
      return VisiblePairs(spec_.mask(), {queries.position, queries.length}, run);
    return SeenAmong(viewer, index, keys).empty() ? 0 : kept_->BlockPairs(queries, run);
  }

 private:
  using Holdings = std::vector<std::vector<RowSet>>;  // By owner and shift.

  static TokenRange Within(const TokenRange& keys, RowRun positions) {
    const int64_t begin = std::max(keys.position, positions.row);
    const int64_t end = std::min(keys.position + keys.length, positions.end());
    return {keys.sequence, begin, end - begin, keys.row + begin - keys.position};
  }

  static int64_t MovedRows(const Holdings& held) {
    int64_t rows = 0;
    for (const std::vector<RowSet>& shifts : held) {
      for (size_t shift = 1; shift < shifts.size(); ++shift) rows += shifts[shift].rows();
    }
    return rows;
  }

  std::span<const RowRun> SeenAmong(int viewer, int index, const TokenRange& keys) const {
    const std::vector<RowRun>& seen = seen_[viewer][index];
    return {std::ranges::upper_bound(seen, keys.position, {}, &RowRun::end),
            std::ranges::lower_bound(seen, keys.position + keys.length, {}, &RowRun::row)};
  }

  RowRun WholePages(RowRun run) const {
    const int64_t first = run.row - run.row % PageRows(spec_);
    return {first, RoundUp(run.end(), PageRows(spec_)) - first};
  }

  Holdings FindHeldRows(bool direct) const {
    Holdings all(size_, std::vector<RowSet>(size_));
    for (int owner = 0; owner < size_; ++owner) {
      std::vector<RowSet>& held = all[owner];
      held[0] = RowSet({WholePages({0, CountRows(keys_[owner])})}, 0);
      const size_t most_runs = kept_ != nullptr ? keys_[owner].size() + kMostExtraRuns : SIZE_MAX;
      for (int shift = size_ - 1; shift > 0; --shift) {
        std::vector<RowRun> runs;
        if (!direct && shift + 1 < size_) runs = held[shift + 1].runs();
        const int viewer = Wrap(owner + shift);
        ForEachInWindow(viewer, owner, [&](int queries, const TokenRange& near) {
          ForEachSeen(viewer, queries, near, [&](const TokenRange& keys) {
            runs.push_back(WholePages({keys.row, keys.length}));
          });
        });
        held[shift] = RowSet(std::move(runs), direct ? 0 : kForwardedGap).Coarsened(most_runs);
      }
    }
    return all;
  }

  const ValidSpec& spec_;
  const KeptBlocks* const kept_;
  const int size_;
  bool direct_;
  std::vector<std::vector<TokenRange>> queries_;
  std::vector<std::vector<TokenRange>> keys_;
  std::vector<std::vector<std::vector<RowRun>>> seen_;  // SeenKeys, by position and query range.
  Holdings held_;
};

// A kernel skips hidden blocks by itself, so a segment ends only where the step's rows do.
std::vector<kernels::Block> BlocksAt(const Ring& ring, int position, int shift) {
  const int owner = ring.Wrap(position - shift);
  std::vector<kernels::Block> blocks;
  ring.ForEachInWindow(position, owner, [&](int queries, const TokenRange& near) {
    kernels::KeySegment* open = nullptr;
    ring.ForEachSeen(position, queries, near, [&](const TokenRange& keys) {
      const kernels::KeySegment segment = {
          .row = static_cast<int32_t>(ring.held(owner, shift).PackedRow(keys.row)),
          .length = static_cast<int32_t>(keys.length),
          .position = static_cast<int32_t>(keys.position)};
      if (open != nullptr && segment.row - open->row == segment.position - open->position) {
        open->length = segment.row + segment.length - open->row;
        return;
      }
      if (blocks.empty() || blocks.back().queries != queries)
        blocks.push_back({.queries = queries});
      open = &blocks.back().keys.emplace_back(segment);
    });
  });
  return blocks;
}

// Turns the rows of `owner` that are held at one shift into those held at a later one.
std::vector<Transfer> TransfersOf(const Ring& ring, int owner, int from_shift, int to_shift,
                                  int peer) {
  const RowSet& from = ring.held(owner, from_shift);
  const RowSet& to = ring.held(owner, to_shift);
  std::vector<Transfer> transfers;
  for (const RowRun& run : to.runs()) {
    transfers.push_back({peer, from.PackedRow(run.row), to.PackedRow(run.row), run.length});
  }
  return transfers;
}

PlanStep ExchangeAt(const Ring& ring, int position, int shift) {
  const int owner = ring.Wrap(position - shift);
  PlanStep step = {.key_rows = ring.held(owner, shift).rows()};
  if (shift == 0) return step;
  const int from_shift = ring.direct() ? 0 : shift - 1;
  const int hop = shift - from_shift;
  step.forwards = from_shift > 0;
  step.sends = TransfersOf(ring, ring.Wrap(position - from_shift), from_shift, shift,
                           ring.Wrap(position + hop));
  step.receives = TransfersOf(ring, owner, from_shift, shift, ring.Wrap(position - hop));
  return step;
}

int64_t MostRowsHeld(const Ring& ring, int shift) {
  int64_t most = 0;
  for (int owner = 0; owner < ring.size(); ++owner) {
    most = std::max(most, ring.held(owner, shift).rows());
  }
  return most;
}

}  // namespace

std::vector<TokenRange> StoredKeys(const ValidSpec& spec, const Layout& layout, int position) {
  std::vector<TokenRange> keys = PositionShard(spec, Side::kKey, layout, position);
  for (int64_t row = 0; TokenRange & range : keys) {
    range.row = row;
    row += RoundUp(range.length, PageRows(spec));
  }
  return keys;
}

Plan MakePlan(const ValidSpec& spec, const Layout& layout, int position) {
  const Ring ring(spec, layout);
  Plan plan = {.query_rows = CountRows(ring.queries(position)),
               .key_rows = CountTokens(ring.keys(position))};
  for (int other = 0; other < ring.size(); ++other) {
    plan.max_query_rows = std::max(plan.max_query_rows, CountRows(ring.queries(other)));
    plan.max_key_rows = std::max(plan.max_key_rows, CountTokens(ring.keys(other)));
  }
  for (const TokenRange& queries : ring.queries(position)) {
    plan.schedule.queries.push_back(SegmentOf(spec, queries));
  }
  for (int shift = 0; shift < ring.size(); ++shift) {
    if (shift > 0) {
      const int64_t received = MostRowsHeld(ring, shift);
      if (received == 0) continue;
      plan.max_received_rows = std::max(plan.max_received_rows, received);
    }
    plan.steps.push_back(ExchangeAt(ring, position, shift));
    plan.schedule.steps.push_back(BlocksAt(ring, position, shift));
  }
  return plan;
}

absl::StatusOr<Plan> WithSelfSends(Plan plan) {
  const int64_t own_rows = plan.key_rows;
  if (own_rows != plan.steps[0].key_rows) {
    return absl::InvalidArgumentError(
        absl::StrCat("ring_share: in 8 bits a rank must hold its keys in runs of a multiple of ",
                     kernels::kPageKeys, ", which ", own_rows, " tokens do not give"));
  }
  for (PlanStep& step : plan.steps) {
    if (own_rows == 0 && step.key_rows > 0) {
      return absl::InvalidArgumentError(absl::StrCat(
          "ring_share: this rank holds 0 keys, so it cannot send itself ", step.key_rows));
    }
    step.forwards = false;
    step.sends.clear();
    for (const Transfer& receive : step.receives) {
      const int64_t end = receive.to_row + receive.rows;
      for (int64_t row = receive.to_row; row < end; row += step.sends.back().rows) {
        const int64_t from_row = row % own_rows;
        step.sends.push_back({0, from_row, row, std::min(end - row, own_rows - from_row)});
      }
    }
    step.receives = step.sends;
  }
  return plan;
}

std::vector<StepLoad> SurveySteps(const ValidSpec& spec, const Layout& layout) {
  const Ring ring(spec, layout);
  std::vector<StepLoad> loads;
  for (int shift = 0; shift < ring.size(); ++shift) {
    StepLoad load = {.key_rows = MostRowsHeld(ring, shift)};
    if (shift > 0 && load.key_rows == 0) continue;
    for (int position = 0; position < ring.size(); ++position) {
      const std::vector<TokenRange>& queries = ring.queries(position);
      double pairs = 0;
      ring.ForEachInWindow(
          position, ring.Wrap(position - shift),
          [&](int i, const TokenRange& keys) { pairs += ring.Pairs(position, i, keys); });
      load.query_rows = std::max(load.query_rows, CountRows(queries));
      load.own_keys = std::max(load.own_keys, CountTokens(ring.keys(position)));
      load.pairs = std::max(load.pairs, pairs);
    }
    loads.push_back(load);
  }
  return loads;
}

double VisiblePairs(const kernels::Mask& mask, RowRun queries, RowRun keys) {
  // The sum of clamp(x, 0, keys.length) over all x below `end`.
  const auto below = [&](int64_t end) {
    const auto rising = static_cast<double>(std::clamp<int64_t>(end, 0, keys.length));
    return rising * (rising - 1) / 2 + std::max(end - rising, 0.0) * keys.length;
  };
  // Over all the queries, the keys that lie before each one's position plus `offset`.
  const auto before = [&](int64_t offset) {
    const int64_t first = std::clamp(queries.row + offset - keys.row, -queries.length, keys.length);
    return below(first + queries.length) - below(first);
  };
  return before(int64_t{mask.right} + 1) - before(-int64_t{mask.left});
}

int64_t CountMovedRows(const ValidSpec& spec, const Layout& layout) {
  return Ring(spec, layout).moved_rows();
}

}  // namespace ringattn::internal
