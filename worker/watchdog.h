// Ends the process unless it is destroyed within --abort-timeout.
#pragma once

#include <thread>

#include "absl/synchronization/notification.h"
#include "daemon/process.h"

namespace ringattn::worker {

class AbortWatchdog {
 public:
  explicit AbortWatchdog(absl::Duration timeout)
      : thread_([this, timeout] {
          if (ended_.WaitForNotificationWithTimeout(timeout)) return;
          daemon::Exit(absl::InternalError("aborted work went on past --abort-timeout"));
        }) {}
  ~AbortWatchdog() { ended_.Notify(); }

 private:
  absl::Notification ended_;
  std::jthread thread_;
};

}  // namespace ringattn::worker
