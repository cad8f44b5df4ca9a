#include "worker/prefix_cache.h"

#include <algorithm>

namespace ringattn::worker {
namespace {

constexpr size_t kMostPrefixes = 256;  // The coordinator remembers no more.

}  // namespace

void PrefixCache::Add(const std::string& id, std::shared_ptr<const encoder::Prefix> prefix) {
  const absl::MutexLock lock(&mutex_);
  if (entries_.size() >= kMostPrefixes) EvictLocked();
  entries_.emplace_back(id, std::move(prefix));
}

std::shared_ptr<const encoder::Prefix> PrefixCache::Find(const std::string& id) {
  const absl::MutexLock lock(&mutex_);
  const auto found = std::ranges::find(entries_, id, &Entry::first);
  if (found == entries_.end()) return nullptr;
  entries_.splice(entries_.end(), entries_, found);
  return found->second;
}

bool PrefixCache::Evict() {
  const absl::MutexLock lock(&mutex_);
  return EvictLocked();
}

bool PrefixCache::EvictLocked() {
  const auto idle = std::ranges::find_if(
      entries_, [](const Entry& entry) { return entry.second.use_count() == 1; });
  if (idle == entries_.end()) return false;
  entries_.erase(idle);
  return true;
}

}  // namespace ringattn::worker
