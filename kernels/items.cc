#include "kernels/items.h"

#include <functional>
#include <numeric>
#include <queue>

namespace ringattn::kernels {
namespace {

// Plays out the run that starts at `begin`, with each item going to the first processor that is
// free. Its share is left as the sum of its costs.
StepPart NextPart(const ItemOrder& order, std::span<const int64_t> tile_costs, int processors,
                  double longest, int32_t begin) {
  std::priority_queue free_at{std::greater<>(), std::vector<int64_t>(processors)};
  StepPart best;
  double best_use = 0;
  double work = 0;
  int64_t time = 0;
  for (int32_t item = begin; item < order.size(); ++item) {
    const int64_t cost = tile_costs[order.At(item).tile];
    const int64_t done = free_at.top() + cost;
    if (item - begin >= processors && done > time && static_cast<double>(done) > longest)
      return best;
    free_at.pop();
    free_at.push(done);
    time = std::max(time, done);
    work += static_cast<double>(cost);
    if (const double use = work / static_cast<double>(time); use >= best_use) {
      best_use = use;
      best = {begin, item + 1, work};
    }
  }
  return {begin, order.size(), work};
}

}  // namespace

int64_t TimeOf(const ItemOrder& order, std::span<const int64_t> tile_costs, int processors) {
  std::priority_queue free_at{std::greater<>(), std::vector<int64_t>(processors)};
  int64_t time = 0;
  for (int32_t item = 0; item < order.size(); ++item) {
    const int64_t done = free_at.top() + tile_costs[order.At(item).tile];
    free_at.pop();
    free_at.push(done);
    time = std::max(time, done);
  }
  return time;
}

std::vector<StepPart> CutIntoParts(const ItemOrder& order, std::span<const int64_t> tile_costs,
                                   int processors, double share) {
  if (share >= 1 || order.size() == 0) return {{0, order.size(), 1}};
  const double total = std::reduce(tile_costs.begin(), tile_costs.end(), 0.0) * order.heads;
  const double longest = 1.5 * share * total / processors;
  std::vector<StepPart> parts;
  for (int32_t begin = 0; begin < order.size(); begin = parts.back().end) {
    parts.push_back(NextPart(order, tile_costs, processors, longest, begin));
    parts.back().share /= total;
  }
  return parts;
}

}  // namespace ringattn::kernels
