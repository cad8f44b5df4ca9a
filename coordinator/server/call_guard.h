// Ends calls from outside their threads: one whose client neither sends nor reads, one that has
// been evicted, and some while the coordinator is past its memory limit.
//
// gRPC gathers a whole message before it tells its size, and takes a flow-control window of each
// stream that nobody reads yet, so that memory can only be measured. Its own ResourceQuota would
// end the workers' streams too.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "coordinator/scheduling/requester.h"

namespace ringattn::coordinator {

int64_t ResidentBytes();

class CallGuard {
 public:
  // One call, for as long as it lasts.
  class Entry {
   public:
    // Tick calls `cancel` at most once, with the cause.
    Entry(CallGuard& guard, std::function<void(const absl::Status&)> cancel,
          std::shared_ptr<Requester> requester = std::make_shared<Requester>());
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry();

    // Around each wait for the client.
    void BeginWait(absl::Time now, bool reading);
    void EndWait();
    void EndInput();
    // Not OK once the call has been ended.
    absl::Status status() const;

   private:
    friend class CallGuard;

    CallGuard& guard_;
    const std::function<void(const absl::Status&)> cancel_;
    const std::shared_ptr<Requester> requester_;
    // The guard's mutex is for all of these.
    std::list<Entry*>::iterator place_;
    absl::Time waiting_since_ = absl::InfiniteFuture();
    bool reading_ = false;
    bool has_input_ = false;
    absl::Status status_;
  };

  // `release` gives the system back what has been freed, before any call is ended for it.
  CallGuard(absl::Duration idle_limit, int64_t limit, std::function<int64_t()> measure,
            std::function<void()> release)
      : idle_limit_(idle_limit),
        limit_(limit),
        measure_(std::move(measure)),
        release_(std::move(release)) {}

  // Nothing says which call has the memory, so it ends the newer half of the likeliest: those whose
  // message is slow to come, or else those that may still send, or else all.
  void Tick(absl::Time now);

 private:
  void End(Entry& entry, const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const absl::Duration idle_limit_;
  const int64_t limit_;
  const std::function<int64_t()> measure_;
  const std::function<void()> release_;
  absl::Mutex mutex_;
  std::list<Entry*> entries_ ABSL_GUARDED_BY(mutex_);  // Newest first.
  int leaving_ ABSL_GUARDED_BY(mutex_) = 0;            // Ended, but with their memory still.
  int64_t bytes_when_ended_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ringattn::coordinator
