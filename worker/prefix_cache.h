// The rank's parts of recent prefixes, in memory that no job needs just now.
#pragma once

#include <list>
#include <memory>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "encoder/encoder.h"

namespace ringattn::worker {

// For any thread. The coordinator counts a prefix only in the jobs that use it, so one that is idle
// must give way to any allocation.
class PrefixCache {
 public:
  void Add(const std::string& id, std::shared_ptr<const encoder::Prefix> prefix);

  // Null if it has been evicted. It is not evicted while the result lasts.
  std::shared_ptr<const encoder::Prefix> Find(const std::string& id);

  // Frees the one that has been idle for longest. False if none is idle.
  bool Evict();

 private:
  using Entry = std::pair<std::string, std::shared_ptr<const encoder::Prefix>>;

  bool EvictLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  std::list<Entry> entries_ ABSL_GUARDED_BY(mutex_);  // The latest to be used is last.
};

}  // namespace ringattn::worker
