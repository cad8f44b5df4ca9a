// Cancels calls whose clients neither send nor read.
#pragma once

#include <functional>
#include <list>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace ringattn::coordinator {

class Watchdog {
 public:
  explicit Watchdog(absl::Duration limit) : limit_(limit) {}

  // Runs `wait`. If that outlasts the limit, Tick calls `cancel`, which must end it.
  bool Watch(const std::function<bool()>& wait, std::function<void()> cancel) {
    mutex_.Lock();
    const auto entry = waits_.emplace(waits_.end(), absl::Now() + limit_, std::move(cancel));
    mutex_.Unlock();
    const bool result = wait();
    const absl::MutexLock lock(&mutex_);
    waits_.erase(entry);
    return result;
  }

  void Tick(absl::Time now) {
    const absl::MutexLock lock(&mutex_);
    for (auto& [deadline, cancel] : waits_) {
      if (deadline > now) continue;
      deadline = absl::InfiniteFuture();
      cancel();
    }
  }

 private:
  const absl::Duration limit_;
  absl::Mutex mutex_;
  std::list<std::pair<absl::Time, std::function<void()>>> waits_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringattn::coordinator
