// Runs work on a rank's device and transport, one piece at a time.
#pragma once

#include <deque>
#include <functional>
#include <future>
#include <thread>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

namespace ringattn::worker {

class DeviceThread {
 public:
  DeviceThread();
  ~DeviceThread();

  // Runs `work` after all that came before it, and waits. An exception becomes a status.
  absl::Status Run(const std::function<absl::Status()>& work) { return Run(work, false); }

  // The same, but if the device is free it runs on the caller's thread, which saves waking two.
  // That suits a GPU. On a CPU, each thread that computes would start a team of its own.
  absl::Status RunHereIfFree(const std::function<absl::Status()>& work) { return Run(work, true); }

 private:
  bool HasNews() const { return !busy_ && (finished_ || !queue_.empty()); }
  absl::Status Run(const std::function<absl::Status()>& work, bool here_if_free);
  void Loop();
  void Execute(std::packaged_task<absl::Status()> work) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  std::deque<std::packaged_task<absl::Status()>> queue_ ABSL_GUARDED_BY(mutex_);
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_;
};

}  // namespace ringattn::worker
