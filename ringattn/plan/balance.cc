#include "ringattn/plan/balance.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "kernels/arithmetic.h"
#include "ringattn/plan/kept_blocks.h"
#include "ringattn/plan/plan.h"

namespace ringattn::internal {
namespace {

// The busiest part's work over the mean, that counts as even.
constexpr double kEven = 1.03;
constexpr double kEvenEnough = 1.05;  // Where no trade of a tile gets that far.
// A kernel computes about so many pairs while a key and its value travel. It is fixed, and not
// measured, so that the same job on the same mesh always has the same shards and the same bits.
constexpr double kPairsPerKey = 8192;
// Runs that are further off than this would be levelled into fragments.
constexpr double kMostSkewToLevel = 1.2;
// What more runs must gain, since they make more keys travel.
constexpr double kFewRunsAdvantage = 1.15;

// Items of known work, each with one of several owners.
struct Deal {
  std::span<const double> work;
  std::vector<int> owners;
  std::vector<double> loads;

  Deal(std::span<const double> items, int parts)
      : work(items), owners(items.size()), loads(parts) {}

  int parts() const { return static_cast<int>(loads.size()); }

  void Give(size_t item, int owner) {
    owners[item] = owner;
    loads[owner] += work[item];
  }
  void Move(size_t item, int owner) {
    loads[owners[item]] -= work[item];
    Give(item, owner);
  }

  // The busiest owner's load over the mean.
  double Skew() const {
    const double total = std::reduce(loads.begin(), loads.end());
    return total > 0 ? std::ranges::max(loads) * parts() / total : 1;
  }
};

// Cuts the items into `rounds` sections of equal length, and gives each owner a run of every
// section: forwards in one, and backwards in the next. Each section makes up for what the earlier
// ones left uneven.
Deal DealRuns(std::span<const double> work, int parts, int rounds) {
  Deal deal(work, parts);
  double dealt = 0;
  size_t item = 0;
  for (int round = 0; round < rounds; ++round) {
    const size_t end = work.size() * (round + 1) / rounds;
    dealt += std::reduce(work.begin() + item, work.begin() + end);
    double due = 0;
    for (int turn = 0; turn < parts; ++turn) {
      const int owner = round % 2 == 0 ? turn : parts - 1 - turn;
      due += dealt / parts - deal.loads[owner];
      for (; item < end && (turn == parts - 1 || work[item] / 2 <= due); ++item) {
        deal.Give(item, owner);
        due -= work[item];
      }
    }
  }
  return deal;
}

// Each item, from the largest down, goes to the owner that has least.
Deal DealLargestFirst(std::span<const double> work, int parts) {
  Deal deal(work, parts);
  std::vector<size_t> items(work.size());
  std::iota(items.begin(), items.end(), 0);
  std::ranges::stable_sort(items, std::greater(), [&](size_t item) { return work[item]; });
  for (const size_t item : items) {
    deal.Give(item, static_cast<int>(std::ranges::min_element(deal.loads) - deal.loads.begin()));
  }
  return deal;
}

// Makes the one move or swap that brings two owners' loads closest, if any brings them closer.
bool Trade(Deal& deal, int busy, int idle) {
  const size_t none = deal.work.size();
  std::vector<std::pair<double, size_t>> returns = {{0, none}};
  for (size_t item = 0; item < none; ++item) {
    if (deal.owners[item] == idle) returns.emplace_back(deal.work[item], item);
  }
  std::ranges::sort(returns);
  const double half_gap = (deal.loads[busy] - deal.loads[idle]) / 2;
  std::tuple best = {0.99 * half_gap, none, none};  // How far from closing the gap, and the items.
  for (size_t item = 0; item < none; ++item) {
    if (deal.owners[item] != busy) continue;
    const double ideal = deal.work[item] - half_gap;
    const auto above = std::ranges::lower_bound(returns, std::pair(ideal, size_t{0}));
    for (auto back = above - (above > returns.begin()); back <= above && back < returns.end();
         ++back) {
      best = std::min(best, {std::abs(back->first - ideal), item, back->second});
    }
  }
  const auto [miss, given, returned] = best;
  if (given == none || half_gap <= 0) return false;
  deal.Move(given, idle);
  if (returned != none) deal.Move(returned, busy);
  return true;
}

// Trades single items away from the busiest owner, until the deal is even or nothing helps.
void Level(Deal& deal) {
  constexpr int kMostTrades = 128;
  constexpr int kMostPartners = 8;
  std::vector<int> owners(deal.parts());
  std::iota(owners.begin(), owners.end(), 0);
  for (int trade = 0; trade < kMostTrades && deal.Skew() > kEven; ++trade) {
    std::ranges::stable_sort(owners, {}, [&](int owner) { return deal.loads[owner]; });
    const auto idlest = std::span(owners).first(std::min(deal.parts() - 1, kMostPartners));
    if (std::ranges::none_of(idlest, [&](int idle) { return Trade(deal, owners.back(), idle); })) {
      return;
    }
  }
}

std::vector<TokenRange> CutIntoTiles(std::span<const int64_t> lengths, int64_t size) {
  std::vector<TokenRange> tiles;
  for (int64_t sequence = 0; sequence < std::ssize(lengths); ++sequence) {
    for (int64_t position = 0; position < lengths[sequence]; position += size) {
      tiles.push_back({sequence, position, std::min(size, lengths[sequence] - position)});
    }
  }
  return tiles;
}

std::vector<double> LengthsOf(std::span<const TokenRange> tiles) {
  std::vector<double> lengths(tiles.size());
  std::ranges::transform(tiles, lengths.begin(), &TokenRange::length);
  return lengths;
}

std::vector<double> WorkOf(const ValidSpec& spec, std::span<const TokenRange> tiles) {
  constexpr double kLeast = 1e-3;  // So that tiles that see nothing are spread out too.
  const KeptBlocks* const kept = spec.kept_blocks().get();
  std::vector<double> work;
  for (const TokenRange& tile : tiles) {
    const kernels::QuerySegment queries = SegmentOf(spec, tile);
    const RowRun keys = {0, spec->kv_lengths[tile.sequence]};
    work.push_back(kLeast +
                   (kept != nullptr
                        ? kept->Blocks(queries, keys)
                        : VisiblePairs(spec.mask(), {queries.position, tile.length}, keys)));
  }
  return work;
}

// By rank. A position's tiles are split evenly among its head groups.
std::vector<std::vector<TokenRange>> JoinTiles(std::span<const TokenRange> tiles,
                                               std::span<const int> positions, const Mesh& mesh) {
  std::vector<int64_t> counts(mesh.ring_size);
  std::vector<int64_t> placed(mesh.ring_size);
  for (const int position : positions) ++counts[position];
  std::vector<std::vector<TokenRange>> shards(mesh.ranks());
  for (size_t i = 0; i < tiles.size(); ++i) {
    const int position = positions[i];
    const int64_t group = placed[position]++ * mesh.head_groups / counts[position];
    AppendTokens(shards[position * mesh.head_groups + group], tiles[i].sequence, tiles[i].position,
                 tiles[i].length);
  }
  return shards;
}

double PairsPerKey(const ValidSpec& spec) { return kPairsPerKey * spec->kv_heads / spec->heads; }

// In pairs of one head. Each step lasts as long as its slowest kernel or transfer, and the rank
// with most rows takes longest to fill.
double TimeOf(const ValidSpec& spec, const Layout& layout) {
  const std::vector<StepLoad> steps = SurveySteps(spec, layout);
  const double pairs_per_key = PairsPerKey(spec);
  double time = pairs_per_key * steps[0].query_rows;
  for (size_t step = 0; step < steps.size(); ++step) {
    const int64_t arriving = step + 1 < steps.size() ? steps[step + 1].key_rows : 0;
    time += std::max(steps[step].pairs, pairs_per_key * arriving);
  }
  return time;
}

// The same if the layout's work, rows and traffic were all spread evenly. Shorter runs cannot beat
// it, since they move no fewer keys.
double EvenTimeOf(const ValidSpec& spec, const Layout& layout) {
  const double pairs = spec.kept_blocks() ? spec.kept_blocks()->pairs() : 0;
  const int64_t queries = std::reduce(spec->lengths.begin(), spec->lengths.end());
  const double transfers = PairsPerKey(spec) * CountMovedRows(spec, layout);
  return (PairsPerKey(spec) * queries + std::max(pairs, transfers)) / layout.mesh.ring_size;
}

// The groups' first places, from each place's group.
std::vector<int> StartsOf(std::span<const int> groups, int count) {
  std::vector<int> starts(count + 1);
  for (const int group : groups) ++starts[group + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  return starts;
}

}  // namespace

std::shared_ptr<const Shards> DealTokens(const ValidSpec& spec, const Mesh& mesh) {
  constexpr int64_t kFewTiles = 16;  // For a position. Then balance matters more than alignment.
  const int positions = mesh.ring_size;
  const bool few = std::reduce(spec->lengths.begin(), spec->lengths.end()) <
                   kFewTiles * positions * kMaskedRunAlignment;
  const int64_t size = few ? spec->block_mask->block_size : kMaskedRunAlignment;
  const std::vector<TokenRange> queries = CutIntoTiles(spec->lengths, size);
  const std::vector<TokenRange> keys = CutIntoTiles(spec->kv_lengths, size);
  const std::vector<double> work = WorkOf(spec, queries);

  // Runs of equal work, in more and more rounds. Equal lengths in two rounds are the zigzag order.
  constexpr std::pair<int, bool> kCandidates[] = {
      {1, true}, {2, false}, {2, true}, {4, true}, {8, true}};
  std::shared_ptr<const Shards> best;
  std::pair<double, double> best_merit;
  for (const auto& [rounds, by_work] : kCandidates) {
    Deal deal(work, positions);
    const std::vector<int> runs =
        DealRuns(by_work ? work : LengthsOf(queries), positions, rounds).owners;
    for (size_t tile = 0; tile < runs.size(); ++tile) deal.Give(tile, runs[tile]);
    if (!by_work && deal.Skew() > kMostSkewToLevel) continue;
    Level(deal);
    // A token's query, key and value stay together wherever the lengths allow it.
    auto shards = std::make_shared<Shards>();
    shards->queries = JoinTiles(queries, deal.owners, mesh);
    shards->keys = spec->kv_lengths == spec->lengths
                       ? shards->queries
                       : JoinTiles(keys, DealRuns(LengthsOf(keys), positions, rounds).owners, mesh);
    const double skew = std::max(deal.Skew(), kEvenEnough);
    const Layout layout = {.mesh = mesh, .shards = shards};
    const double time = TimeOf(spec, layout);
    if (best && std::pair(skew, time * kFewRunsAdvantage) >= best_merit) continue;
    best = std::move(shards);
    best_merit = {skew, time};
    if (skew <= kEvenEnough && time <= kFewRunsAdvantage * EvenTimeOf(spec, layout)) break;
  }
  return best;
}

void DealHeads(const ValidSpec& spec, Layout& layout) {
  const KeptBlocks* const kept = spec.kept_blocks().get();
  const int groups = layout.mesh.head_groups;
  if (kept == nullptr || spec->block_mask->heads == 1 || groups == 1) return;
  std::vector<double> work(spec->heads);
  for (int head = 0; head < spec->heads; ++head) work[head] = kept->BlocksOfHead(head);

  Deal equal(work, groups);
  for (int group = 0; group < groups; ++group) {
    const HeadRange heads = HeadsOfGroup(spec, layout, group).query;
    for (int i = 0; i < heads.count; ++i) equal.Give(heads.first + i, group);
  }
  if (equal.Skew() <= kEven) return;

  // Heads that share a K/V head move as one. A dense bias is the caller's, and so fixes the order.
  const int sharing = spec->kv_heads == 1 ? 1 : spec->heads / spec->kv_heads;
  const int bundle = spec->dense_bias ? spec->heads : sharing;
  std::vector<double> bundles(spec->heads / bundle);
  for (int head = 0; head < spec->heads; ++head) bundles[head / bundle] += work[head];
  Deal whole = DealLargestFirst(bundles, groups);
  Level(whole);
  std::vector<int> order(spec->heads);
  std::iota(order.begin(), order.end(), 0);
  const auto group_of = [&](int head) { return whole.owners[head / bundle]; };
  std::ranges::stable_sort(order, {}, group_of);

  // Cutting through a bundle makes two groups take its K/V head, so it must gain something.
  std::vector<double> placed(order.size());
  std::ranges::transform(order, placed.begin(), [&](int head) { return work[head]; });
  Deal cut = DealRuns(placed, groups, 1);
  const bool cuts = cut.Skew() * kEven < whole.Skew();
  if ((cuts ? cut : whole).Skew() >= equal.Skew()) return;
  if (!cuts) std::ranges::transform(order, cut.owners.begin(), group_of);
  layout.head_starts = StartsOf(cut.owners, groups);
  layout.head_order = std::move(order);
}

}  // namespace ringattn::internal
