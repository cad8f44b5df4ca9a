// What everything that makes a caller wait has in common.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace ringattn::coordinator {

// Gives something back when its last copy is destroyed.
using Lease = std::shared_ptr<void>;

// It calls `release` under `mutex`, which outlives it.
inline Lease MakeLease(absl::Mutex& mutex, std::function<void()> release) {
  return {&mutex, [release = std::move(release)](absl::Mutex* own) {
            const absl::MutexLock lock(own);
            release();
          }};
}

// Not OK once the caller has stopped waiting. Any thread may ask.
using CancelCheck = std::function<absl::Status()>;

// How often a caller that waits checks for what WakeCancelled is not called for. A long queue would
// otherwise spend its host's time on that.
inline absl::Duration CancelPollPeriod(size_t waiting) {
  return absl::Milliseconds(std::max<size_t>(50, 16 * waiting));
}

}  // namespace ringattn::coordinator
