#include "kernels/items.h"

#include <functional>
#include <numeric>
#include <queue>

#include "absl/strings/str_cat.h"

namespace ringattn::kernels {
namespace {

// Plays out a launch, in which each item goes to the first processor that is free.
class Timeline {
 public:
  explicit Timeline(int processors)
      : free_at_(std::greater<>(), std::vector<int64_t>(processors)) {}

  // When an item that was added now would end.
  int64_t EndOfNext(int64_t cost) const { return free_at_.top() + cost; }

  void Add(int64_t cost) {
    const int64_t done = EndOfNext(cost);
    free_at_.pop();
    free_at_.push(done);
    end_ = std::max(end_, done);
  }

  int64_t end() const { return end_; }

 private:
  std::priority_queue<int64_t, std::vector<int64_t>, std::greater<>> free_at_;
  int64_t end_ = 0;
};

// The run that starts at `begin`. Its share is left as the sum of its costs.
StepPart NextPart(const ItemOrder& order, std::span<const int64_t> tile_costs, int processors,
                  double longest, int32_t begin) {
  Timeline timeline(processors);
  StepPart best;
  double best_use = 0;
  double work = 0;
  for (int32_t item = begin; item < order.size(); ++item) {
    const int64_t cost = tile_costs[order.At(item).tile];
    const int64_t done = timeline.EndOfNext(cost);
    if (item - begin >= processors && done > timeline.end() && static_cast<double>(done) > longest)
      return best;
    timeline.Add(cost);
    work += static_cast<double>(cost);
    if (const double use = work / static_cast<double>(timeline.end()); use >= best_use) {
      best_use = use;
      best = {begin, item + 1, work};
    }
  }
  return {begin, order.size(), work};
}

}  // namespace

absl::Status CheckItemCount(int64_t tiles, int heads) {
  if (tiles * heads <= INT32_MAX) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat(tiles, " tiles of ", heads, " heads are too many for one job"));
}

int64_t TimeOf(const ItemOrder& order, std::span<const int64_t> tile_costs, int processors) {
  Timeline timeline(processors);
  for (int32_t item = 0; item < order.size(); ++item) timeline.Add(tile_costs[order.At(item).tile]);
  return timeline.end();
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
