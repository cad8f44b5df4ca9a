// Weighted fair queueing, self-clocked: it reads no clock, and remembers nothing of an idle client.
//
// Each item is stamped with the virtual time at which it would finish if every flow that waits were
// served at once, each in proportion to its weight. The queue is in the order of those stamps, and
// virtual time is the stamp of the last item served. So no item waits for ever.
#pragma once

#include <algorithm>
#include <cstddef>
#include <list>
#include <vector>

#include "ringattn/v1/ringattn.pb.h"

namespace ringattn::coordinator {

constexpr double WeightOf(v1::Priority priority) {
  if (priority == v1::PRIORITY_LOW) return 0.25;
  return priority == v1::PRIORITY_HIGH ? 4 : 1;
}

// One client's calls of one priority, which keep their order.
struct Flow {
  size_t client = 0;
  v1::Priority priority = v1::PRIORITY_NORMAL;

  bool operator==(const Flow&) const = default;
};

// The jobs that have one of a rank's few places. However many of them one flow has taken, the rank
// still has one for another flow, until as many flows as places share it.
class Places {
 public:
  void Add(const Flow& flow) {
    ++jobs_;
    if (!Has(flow)) flows_.push_back(flow);
  }
  bool Has(const Flow& flow) const { return std::ranges::count(flows_, flow) > 0; }
  bool IsFull(int limit) const { return std::ssize(flows_) >= limit; }
  bool HasRoom(const Flow& flow, int limit) const {
    return jobs_ < limit || (!IsFull(limit) && !Has(flow));
  }

 private:
  int jobs_ = 0;
  std::vector<Flow> flows_;
};

// It owns no item.
template <typename Item>
class FairQueue {
 public:
  struct Entry {
    Item* item = nullptr;
    Flow flow;
    double finish = 0;
  };

  // `cost` is above 0, so the item goes after all that have been served.
  void Push(Item& item, const Flow& flow, double cost) {
    const auto last = std::find_if(entries_.rbegin(), entries_.rend(),
                                   [&](const Entry& entry) { return entry.flow == flow; });
    const double start = last == entries_.rend() ? now_ : std::max(now_, last->finish);
    const double finish = start + cost / WeightOf(flow.priority);
    const auto before = std::find_if(entries_.rbegin(), entries_.rend(),
                                     [&](const Entry& entry) { return entry.finish <= finish; });
    entries_.insert(before.base(), {&item, flow, finish});
  }

  // It stays in the queue until it is erased.
  void Serve(const Item& item) { now_ = std::max(now_, Find(item)->finish); }

  void Erase(const Item& item) {
    entries_.erase(Find(item));
    if (entries_.empty()) now_ = 0;
  }

  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }
  bool empty() const { return entries_.empty(); }
  size_t size() const { return entries_.size(); }
  Item& front() const { return *entries_.front().item; }

 private:
  auto Find(const Item& item) { return std::ranges::find(entries_, &item, &Entry::item); }

  std::list<Entry> entries_;
  double now_ = 0;
};

}  // namespace ringattn::coordinator
