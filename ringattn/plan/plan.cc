#include "ringattn/plan/plan.h"

#include <algorithm>
#include <functional>
#include <numeric>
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
// Fetching uses links between all positions, and not only neighbours. A block mask must leave
// at most this share of a whole ring's rows to move for that.
constexpr double kMostFetchedShare = 0.7;
// The rows, in mean shards, that a position's two buffers may hold together when shifts share
// steps.
constexpr int64_t kMostGatheredShards = 4;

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
      : spec_(spec), kept_(spec.kept_blocks().get()), size_(layout.mesh.ring_size), seen_(size_) {
    for (int position = 0; position < size_; ++position) {
      queries_.push_back(PositionShard(spec, Side::kQuery, layout, position));
      keys_.push_back(StoredKeys(spec, layout, position));
      if (kept_ == nullptr) continue;
      for (const TokenRange& range : queries_.back()) {
        seen_[position].push_back(
            kept_->SeenKeys(SegmentOf(spec, range), spec->kv_lengths[range.sequence]));
      }
    }
    const int64_t keys = std::reduce(spec->kv_lengths.begin(), spec->kv_lengths.end());
    direct_ = spec->window || kept_ != nullptr;
    FindHeldRows();
    if (direct_ && !spec->window && moved_rows() > kMostFetchedShare * keys * (size_ - 1)) {
      direct_ = false;
      FindHeldRows();
    }
    const bool gathers = kept_ != nullptr && direct_;
    const int64_t room = gathers ? kMostGatheredShards * keys / size_ : 0;
    steps_ = GroupShifts(room);
    if (gathers && steps_.size() > 2) steps_ = GroupShifts(room / 2);
  }

  int size() const { return size_; }
  bool direct() const { return direct_; }
  int Wrap(int position) const { return (position + size_) % size_; }
  const std::vector<TokenRange>& queries(int position) const { return queries_[position]; }
  const std::vector<TokenRange>& keys(int position) const { return keys_[position]; }

  // The rows of `owner` that position owner + shift holds.
  const RowSet& held(int owner, int shift) const { return held_[owner][shift]; }
  int64_t moved_rows() const {
    int64_t rows = 0;
    for (const std::vector<RowSet>& shifts : held_) {
      for (int shift = 1; shift < size_; ++shift) rows += shifts[shift].rows();
    }
    return rows;
  }

  int steps() const { return static_cast<int>(steps_.size()); }
  const std::vector<int>& shifts(int step) const { return steps_[step]; }

  // A step's buffer has the rows of its shifts one after another. This is where those of `shift`
  // start, or with kEnd where they all end.
  static constexpr int kEnd = -1;
  int64_t RowOfShift(int position, int step, int shift) const {
    int64_t row = 0;
    for (const int earlier : steps_[step]) {
      if (earlier == shift) break;
      row += held(Wrap(position - earlier), earlier).rows();
    }
    return row;
  }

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
  static TokenRange Within(const TokenRange& keys, RowRun positions) {
    const int64_t begin = std::max(keys.position, positions.row);
    const int64_t end = std::min(keys.position + keys.length, positions.end());
    return {keys.sequence, begin, end - begin, keys.row + begin - keys.position};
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

  void FindHeldRows() {
    held_.assign(size_, std::vector<RowSet>(size_));
    for (int owner = 0; owner < size_; ++owner) {
      std::vector<RowSet>& held = held_[owner];
      held[0] = RowSet({WholePages({0, CountRows(keys_[owner])})}, 0);
      const size_t most_runs = kept_ != nullptr ? keys_[owner].size() + kMostExtraRuns : SIZE_MAX;
      for (int shift = size_ - 1; shift > 0; --shift) {
        std::vector<RowRun> runs;
        if (!direct_ && shift + 1 < size_) runs = held[shift + 1].runs();
        const int viewer = Wrap(owner + shift);
        ForEachInWindow(viewer, owner, [&](int queries, const TokenRange& near) {
          ForEachSeen(viewer, queries, near, [&](const TokenRange& keys) {
            runs.push_back(WholePages({keys.row, keys.length}));
          });
        });
        held[shift] = RowSet(std::move(runs), direct_ ? 0 : kForwardedGap).Coarsened(most_runs);
      }
    }
  }

  // Shifts share a step for as long as no position then receives more than `room` rows in it.
  std::vector<std::vector<int>> GroupShifts(int64_t room) const {
    std::vector<std::vector<int>> steps = {{0}};
    std::vector<int64_t> filled(size_);
    for (int shift = 1; shift < size_; ++shift) {
      std::vector<int64_t> rows(size_);
      for (int owner = 0; owner < size_; ++owner)
        rows[Wrap(owner + shift)] = held(owner, shift).rows();
      if (std::ranges::max(rows) == 0) continue;
      std::ranges::transform(filled, rows, filled.begin(), std::plus());
      if (steps.size() == 1 || std::ranges::max(filled) > room) {
        steps.emplace_back();
        filled = rows;
      }
      steps.back().push_back(shift);
    }
    return steps;
  }

  const ValidSpec& spec_;
  const KeptBlocks* const kept_;
  const int size_;
  bool direct_ = false;
  std::vector<std::vector<TokenRange>> queries_;
  std::vector<std::vector<TokenRange>> keys_;
  std::vector<std::vector<std::vector<RowRun>>> seen_;  // SeenKeys, by position and query range.
  std::vector<std::vector<RowSet>> held_;               // By owner and shift.
  std::vector<std::vector<int>> steps_;                 // The shifts of each.
};

// A kernel skips hidden blocks by itself, so a segment ends only where the step's rows do.
std::vector<kernels::Block> BlocksAt(const Ring& ring, int position, int step) {
  std::vector<std::vector<kernels::KeySegment>> segments(ring.queries(position).size());
  for (const int shift : ring.shifts(step)) {
    const int owner = ring.Wrap(position - shift);
    const int64_t first_row = ring.RowOfShift(position, step, shift);
    ring.ForEachInWindow(position, owner, [&](int queries, const TokenRange& near) {
      kernels::KeySegment* open = nullptr;
      ring.ForEachSeen(position, queries, near, [&](const TokenRange& keys) {
        const kernels::KeySegment segment = {
            .row = static_cast<int32_t>(first_row + ring.held(owner, shift).PackedRow(keys.row)),
            .length = static_cast<int32_t>(keys.length),
            .position = static_cast<int32_t>(keys.position)};
        if (open != nullptr && segment.row - open->row == segment.position - open->position) {
          open->length = segment.row + segment.length - open->row;
        } else {
          open = &segments[queries].emplace_back(segment);
        }
      });
    });
  }
  std::vector<kernels::Block> blocks;
  for (int queries = 0; queries < std::ssize(segments); ++queries) {
    if (segments[queries].empty()) continue;
    std::ranges::sort(segments[queries], {}, &kernels::KeySegment::position);
    blocks.push_back({queries, std::move(segments[queries])});
  }
  return blocks;
}

// Brings `receiver` the rows that it holds at one shift of a step, from the position `hop` before
// it.
void AddTransfers(const Ring& ring, int receiver, int step, int shift, int hop, int peer,
                  std::vector<Transfer>& transfers) {
  const int owner = ring.Wrap(receiver - shift);
  const RowSet& from = ring.held(owner, shift - hop);
  const RowSet& to = ring.held(owner, shift);
  const int64_t first_row = ring.RowOfShift(receiver, step, shift);
  for (const RowRun& run : to.runs()) {
    transfers.push_back(
        {peer, from.PackedRow(run.row), first_row + to.PackedRow(run.row), run.length});
  }
}

PlanStep ExchangeAt(const Ring& ring, int position, int step) {
  PlanStep exchange = {.key_rows = ring.RowOfShift(position, step, Ring::kEnd)};
  if (step == 0) return exchange;
  for (const int shift : ring.shifts(step)) {
    const int hop = ring.direct() ? shift : 1;
    const int next = ring.Wrap(position + hop);
    exchange.forwards = hop < shift;
    AddTransfers(ring, next, step, shift, hop, next, exchange.sends);
    AddTransfers(ring, position, step, shift, hop, ring.Wrap(position - hop), exchange.receives);
  }
  return exchange;
}

int64_t MostRowsHeld(const Ring& ring, int step) {
  int64_t most = 0;
  for (int position = 0; position < ring.size(); ++position) {
    most = std::max(most, ring.RowOfShift(position, step, Ring::kEnd));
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
  for (int step = 0; step < ring.steps(); ++step) {
    if (step > 0)
      plan.max_received_rows = std::max(plan.max_received_rows, MostRowsHeld(ring, step));
    plan.steps.push_back(ExchangeAt(ring, position, step));
    plan.schedule.steps.push_back(BlocksAt(ring, position, step));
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
  std::vector<StepLoad> loads(ring.steps());
  double last_two = 0;  // The most pairs of any position in those steps together.
  for (int position = 0; position < ring.size(); ++position) {
    const int64_t own_keys = CountTokens(ring.keys(position));
    double late_pairs = 0;
    for (int step = 0; step < ring.steps(); ++step) {
      double pairs = 0;
      for (const int shift : ring.shifts(step)) {
        ring.ForEachInWindow(
            position, ring.Wrap(position - shift),
            [&](int i, const TokenRange& keys) { pairs += ring.Pairs(position, i, keys); });
      }
      StepLoad& load = loads[step];
      load.query_rows = std::max(load.query_rows, CountRows(ring.queries(position)));
      load.key_rows = std::max(load.key_rows, ring.RowOfShift(position, step, Ring::kEnd));
      load.own_keys = std::max(load.own_keys, own_keys);
      load.pairs = std::max(load.pairs, pairs);
      if (step + 2 >= ring.steps()) late_pairs += pairs;
    }
    last_two = std::max(last_two, late_pairs);
  }
  // The last transfer starts before the second last kernel, so no position waits for another's.
  // What one has more of there, another may have more of in the last step.
  if (spec.kept_blocks() && loads.size() > 1) loads.end()[-2].pairs = last_two - loads.back().pairs;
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
