#include "kernels/hopper/work_plan.h"

#include <algorithm>
#include <optional>

#include "kernels/arithmetic.h"

namespace ringattn::kernels::hopper {
namespace {

constexpr int kWarpgroupRows = 64;
constexpr int kWarpgroups = 3;  // Of a block, in 8 bits.

// A page is loaded whole. The keys that this adds were left out because the mask hides them.
void StartAtPages(std::vector<KeySegment>& spans) {
  for (KeySegment& span : spans) {
    const int32_t added = span.row % kPageKeys;
    span = {span.row - added, span.length + added, span.position - added};
  }
}

class Planner {
 public:
  // `ends_low` says that the schedule is from WithLowTiles.
  Planner(const AttentionProblem& problem, const BlockSchedule& schedule, const Grid& grid,
          bool ends_low)
      : problem_(problem), grid_(grid), ends_low_(ends_low), plan_{.schedule = Cut(schedule)} {}

  WorkPlan Plan() && {
    for (const Tile& tile : plan_.schedule.tiles) {
      plan_.most_keys = std::max(plan_.most_keys, KeysOf(tile));
    }
    plan_.deals = ShouldDeal();
    for (int step = 0; step < steps(); ++step) plan_.steps.push_back(Order(step));
    return std::move(plan_);
  }

 private:
  bool sparse() const { return problem_.block_mask.size > 0; }
  int steps() const { return static_cast<int>(plan_.schedule.step_starts.size()) - 1; }

  TileSchedule Cut(const BlockSchedule& schedule) const {
    if (sparse()) return CutAtBlocks(schedule, problem_, grid_.tile_rows, kSparseTile);
    TileSchedule tiles = CutIntoTiles(schedule, problem_.mask, grid_.tile_rows);
    // In 8 bits, each tile of keys has its own sum already.
    problem_.quantized ? StartAtPages(tiles.spans) : CutLongSpans(tiles);
    return tiles;
  }

  std::span<const Tile> TilesOf(int step) const {
    const TileSchedule& schedule = plan_.schedule;
    return {schedule.tiles.begin() + schedule.step_starts[step],
            schedule.tiles.begin() + schedule.step_starts[step + 1]};
  }

  // As the dispatcher counts them, if a block mask keeps them all.
  int64_t KeysOf(const Tile& tile) const {
    return sparse() ? int64_t{tile.span_count} * kSparseTile
                    : CountKeys(tile, plan_.schedule.spans);
  }
  int64_t KeyTilesOf(const Tile& tile) const { return CeilDiv(KeysOf(tile), grid_.tile_keys); }

  // In 8 bits, a warpgroup with no queries skips its arithmetic. On an H200, one warpgroup then
  // takes 55% of the time of three, and two take 75%.
  int64_t CostOf(const Tile& tile) const {
    if (sparse()) return 1;  // The host does not know which item has which place.
    const int64_t turns = KeyTilesOf(tile) + 1;
    if (!problem_.quantized) return turns;
    constexpr int kTimes[kWarpgroups] = {7, 10, 13};
    return turns *
           kTimes[std::min<int64_t>(CeilDiv(tile.queries.length, kWarpgroupRows), kWarpgroups) - 1];
  }

  // Claiming costs a trip to memory, which shows in a short launch. But only claims can make up for
  // the processors that a ring's transfers hold, or for what a block mask hides.
  bool ShouldDeal() const {
    constexpr int64_t kMostKeysOfABlock = 8192;
    const int64_t turns = CeilDiv(std::ssize(TilesOf(0)) * problem_.heads, grid_.clusters);
    return !sparse() && steps() == 1 &&
           turns * RoundUp(plan_.most_keys, grid_.tile_keys) <= kMostKeysOfABlock;
  }

  // Odd steps go backwards, since the step before left its last queries and state in the cache.
  StepWork Order(int step) const {
    const std::span<const Tile> tiles = TilesOf(step);
    StepWork work = {.order = {.tiles = static_cast<int32_t>(tiles.size()),
                               .heads = problem_.heads,
                               .heads_per_section = HeadsPerSection(tiles),
                               .backwards = step % 2 == 1}};
    for (const Tile& tile : tiles) work.tile_costs.push_back(CostOf(tile));
    return work;
  }

  // With equal tiles, one head at a time is kindest to the cache. Where they differ, several heads
  // together leave enough short ones to fill the end of the launch.
  int HeadsPerSection(std::span<const Tile> tiles) const {
    constexpr int64_t kCacheBytes = 16 << 20;
    if (tiles.empty()) return 1;
    if (!ends_low_ && KeyTilesOf(tiles.front()) == KeyTilesOf(tiles.back())) return 1;
    if (plan_.deals) return problem_.heads;
    int64_t key_rows = 1;
    for (const KeySegment& span : plan_.schedule.spans) {
      key_rows = std::max<int64_t>(key_rows, span.row + span.length);
    }
    const int64_t head_bytes = key_rows * (problem_.head_size + problem_.v_head_size) *
                               (problem_.quantized ? 1 : SizeOf(problem_.dtype));
    const int64_t kv_heads = std::max<int64_t>(kCacheBytes / head_bytes, 1);
    return static_cast<int>(
        std::min<int64_t>(kv_heads * problem_.heads_per_kv_head, problem_.heads));
  }

  const AttentionProblem& problem_;
  const Grid grid_;
  const bool ends_low_;
  WorkPlan plan_;
};

// Of a plan's only step. Items are dealt to and fro, as the dispatcher does it.
int64_t TimeOf(const WorkPlan& plan, int clusters) {
  const auto& [order, costs] = plan.steps.front();
  if (!plan.deals) return kernels::TimeOf(order, costs, clusters);
  std::vector<int64_t> busy(clusters);
  for (int32_t item = 0; item < order.size(); ++item) {
    const int place = item % clusters;
    busy[item / clusters % 2 == 0 ? place : clusters - 1 - place] += costs[order.At(item).tile];
  }
  return std::ranges::max(busy);
}

// Only in a launch of a few waves do the processors that its last wave leaves idle matter. A mask
// makes tiles of many lengths already, and a tile in a ring needs a whole state whatever its
// height.
bool MayLowerTiles(const AttentionProblem& problem, const WorkPlan& plan, const Grid& grid) {
  constexpr int kMostWaves = 10;
  const int64_t items = int64_t{plan.steps[0].order.tiles} * problem.heads;
  return problem.quantized && grid.tile_rows == kWarpgroups * kWarpgroupRows &&
         problem.mask.left == kUnbounded && problem.mask.right == kUnbounded &&
         plan.steps.size() == 1 && items > grid.clusters &&
         items <= int64_t{kMostWaves} * grid.clusters;
}

// Ends the longest segment in tiles of two warpgroups, so that it has `more` tiles than it needs.
std::optional<BlockSchedule> WithLowTiles(BlockSchedule schedule, int more) {
  std::vector<Block>& blocks = schedule.steps.front();
  const auto longest = std::ranges::max_element(
      blocks, {}, [&](const Block& block) { return schedule.queries[block.queries].length; });
  if (longest == blocks.end()) return std::nullopt;
  const Block block = *longest;
  const QuerySegment whole = schedule.queries[block.queries];
  const int warpgroups = static_cast<int>(CeilDiv(whole.length, kWarpgroupRows));
  const int tiles = static_cast<int>(CeilDiv(warpgroups, kWarpgroups)) + more;
  const int tall_tiles = warpgroups - 2 * tiles;
  if (tall_tiles < 0) return std::nullopt;

  constexpr int kLowRows = 2 * kWarpgroupRows;
  const int first_rows = std::max(tall_tiles * kWarpgroups * kWarpgroupRows, kLowRows);
  schedule.queries[block.queries].length = std::min(first_rows, whole.length);
  for (QuerySegment rest = whole.From(first_rows); rest.length > 0; rest = rest.From(kLowRows)) {
    blocks.push_back({static_cast<int32_t>(schedule.queries.size()), block.keys});
    schedule.queries.emplace_back(rest).length = std::min(rest.length, kLowRows);
  }
  return schedule;
}

}  // namespace

// Lower tiles are slower for each row, but a few of them can make the processors finish together.
WorkPlan PlanWork(const AttentionProblem& problem, const BlockSchedule& schedule,
                  const Grid& grid) {
  constexpr int kMostExtraTiles = 3;
  constexpr int kLeastGainPercent = 2;
  WorkPlan best = Planner(problem, schedule, grid, /*ends_low=*/false).Plan();
  if (!MayLowerTiles(problem, best, grid)) return best;
  int64_t best_time = TimeOf(best, grid.clusters);
  for (int more = 0; more <= kMostExtraTiles; ++more) {
    const std::optional<BlockSchedule> lowered = WithLowTiles(schedule, more);
    if (!lowered) break;
    WorkPlan plan = Planner(problem, *lowered, grid, /*ends_low=*/true).Plan();
    const int64_t time = TimeOf(plan, grid.clusters);
    if (100 * time >= (100 - kLeastGainPercent) * best_time) continue;
    best = std::move(plan);
    best_time = time;
  }
  return best;
}

}  // namespace ringattn::kernels::hopper
