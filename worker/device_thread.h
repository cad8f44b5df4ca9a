// Runs work on a rank's device and transport, one piece at a time and in the order of arrival.
//
// Work may step aside for what waits behind it. It then keeps its thread, so the next piece gets
// another. Without that, one thread runs everything.
#pragma once

#include <deque>
#include <functional>
#include <future>
#include <list>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

namespace ringattn::worker {

class DeviceThread {
 public:
  ~DeviceThread();

  // Runs `work` after all that came before it, and waits. An exception becomes a status.
  absl::Status Run(const std::function<absl::Status()>& work) { return Run(work, false); }

  // The same, but if the device is free it runs on the caller's thread, which saves waking two.
  // That suits a GPU. On a CPU, each thread that computes would start a team of its own.
  absl::Status RunHereIfFree(const std::function<absl::Status()>& work) { return Run(work, true); }

  // For the work that is running. It gives up the device for as long as `wait` takes, and then
  // goes to the back of the line.
  void StepAside(absl::FunctionRef<void()> wait);

 private:
  using Work = std::packaged_task<absl::Status()>;

  // Work that has not begun, or else the flag that work which stepped aside waits for.
  struct Waiter {
    Work work;
    bool* resumed = nullptr;
  };

  struct Runner {
    bool HasNews() const { return work.valid() || finished; }

    Work work;  // Valid until it has ended.
    bool finished = false;
    std::jthread thread;
  };

  absl::Status Run(const std::function<absl::Status()>& work, bool here_if_free);
  void Loop(Runner& runner);
  void Execute(Work& work) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StartNext() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  std::deque<Waiter> line_ ABSL_GUARDED_BY(mutex_);
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;
  std::list<Runner> runners_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringattn::worker
