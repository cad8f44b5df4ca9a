#include "coordinator/scheduling/prefixes.h"

#include <algorithm>

#include "base/status_macros.h"

namespace ringattn::coordinator {
namespace {

constexpr size_t kMostPrefixes = 256;

}  // namespace

bool HeldPrefix::intact() const {
  return std::ranges::none_of(
      ranks, [this](int rank) { return epoch->DepartureOf(rank).stop_requested(); });
}

absl::StatusOr<Prefixes::Lookup> Prefixes::Find(
    const std::string& key, const std::function<bool(const HeldPrefix&)>& usable,
    const CancelCheck& cancelled) {
  const absl::MutexLock lock(&mutex_);
  for (;; computed_.WaitWithTimeout(&mutex_, CancelPollPeriod(0))) {
    const auto found = std::ranges::find(entries_, key, &Entry::first);
    if (found != entries_.end() && usable(found->second)) {
      entries_.splice(entries_.end(), entries_, found);
      return Lookup{.held = found->second};
    }
    if (computing_.insert(key).second) break;
    RETURN_IF_ERROR(cancelled());
  }
  return Lookup{.computing = MakeLease(mutex_, [this, key] {
                  computing_.erase(key);
                  computed_.SignalAll();
                })};
}

bool Prefixes::Expects(const std::string& key) const {
  const absl::MutexLock lock(&mutex_);
  return computing_.contains(key) || std::ranges::count(entries_, key, &Entry::first) > 0;
}

std::multiset<int> Prefixes::TakenRanks() const {
  const absl::MutexLock lock(&mutex_);
  std::multiset<int> ranks;
  for (const auto& [key, held] : entries_) {
    if (held.intact()) ranks.insert(held.ranks.begin(), held.ranks.end());
  }
  return ranks;
}

void Prefixes::Remember(const std::string& key, HeldPrefix held) {
  const absl::MutexLock lock(&mutex_);
  entries_.remove_if([&](const Entry& entry) { return entry.first == key; });
  if (entries_.size() >= kMostPrefixes) entries_.pop_front();
  entries_.emplace_back(key, std::move(held));
}

void Prefixes::Forget(const std::string& id) {
  const absl::MutexLock lock(&mutex_);
  entries_.remove_if([&](const Entry& entry) { return entry.second.id == id; });
}

}  // namespace ringattn::coordinator
