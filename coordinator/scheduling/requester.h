// The far end of one call, as all that shares the service among clients sees it.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <limits>
#include <string_view>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace ringattn::coordinator {

// For how long a client may stall while it holds something that another client waits for.
inline constexpr absl::Duration kPatience = absl::Seconds(2);

// For any thread.
class Requester {
 public:
  explicit Requester(std::string_view client = "", absl::Time deadline = absl::InfiniteFuture())
      : client_(std::hash<std::string_view>()(client)), deadline_(deadline) {}

  // The same for all the calls of one client.
  size_t client() const { return client_; }
  absl::Time deadline() const { return deadline_; }

  // Around each wait for the client.
  void BeginWait(absl::Time since) { awaited_since_ = absl::ToUnixMicros(since); }
  void EndWait() {
    awaited_since_ = kNever;
    heard_ = true;
  }
  absl::Duration StalledFor(absl::Time now) const {
    const int64_t since = awaited_since_;
    return since == kNever ? absl::ZeroDuration() : now - absl::FromUnixMicros(since);
  }
  // Whether its first message has come.
  bool heard() const { return heard_; }

  // Asks the server to end the call, because others need what it holds.
  void Evict(const absl::Status& cause) {
    const absl::MutexLock lock(&mutex_);
    eviction_.Update(cause);
  }
  absl::Status eviction() const {
    const absl::MutexLock lock(&mutex_);
    return eviction_;
  }

  // The ranks that are computing for it, each once for every task.
  std::atomic<int> computing_ranks = 0;

 private:
  static constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

  const size_t client_;
  const absl::Time deadline_;
  std::atomic<int64_t> awaited_since_ = kNever;
  std::atomic<bool> heard_ = false;
  mutable absl::Mutex mutex_;
  absl::Status eviction_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringattn::coordinator
