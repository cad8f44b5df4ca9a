// A distribution's abseil is not instrumented, so ThreadSanitizer cannot see its locks. These
// definitions take the place of the library's: each calls it, and declares the ordering it gives.
#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

#include <thread>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"

namespace {

// Calls the library's definition of the function that calls this.
template <typename Result, typename... Arguments>
[[gnu::noinline]] Result CallLibrary(Arguments... arguments) {
  Dl_info caller = {};
  dladdr(__builtin_return_address(0), &caller);
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_NEXT, caller.dli_sname))(
      arguments...);
}

// The library's graph of locks has a lock of its own, which cannot be replaced.
[[gnu::constructor]] void SkipDeadlockChecks() {
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
}

}  // namespace

void absl::Mutex::Lock() {
  CallLibrary<void>(this);
  __tsan_acquire(this);
}

void absl::Mutex::Unlock() {
  __tsan_release(this);
  CallLibrary<void>(this);
}

// Unlike the library's, it evaluates the condition where the lock is seen to be held.
bool absl::Mutex::AwaitWithDeadline(const absl::Condition& condition, absl::Time deadline) {
  while (!condition.Eval()) {
    if (absl::Now() >= deadline) return false;
    Unlock();
    std::this_thread::yield();
    Lock();
  }
  return true;
}

void absl::Mutex::Await(const absl::Condition& condition) {
  AwaitWithDeadline(condition, absl::InfiniteFuture());
}

void absl::CondVar::Wait(absl::Mutex* mutex) {
  __tsan_release(mutex);
  CallLibrary<void>(this, mutex);
  __tsan_acquire(mutex);
}

bool absl::CondVar::WaitWithTimeout(absl::Mutex* mutex, absl::Duration timeout) {
  __tsan_release(mutex);
  const bool timed_out = CallLibrary<bool>(this, mutex, timeout);
  __tsan_acquire(mutex);
  return timed_out;
}

void absl::Notification::Notify() {
  __tsan_release(this);
  CallLibrary<void>(this);
}

void absl::Notification::WaitForNotification() const {
  CallLibrary<void>(this);
  __tsan_acquire(const_cast<Notification*>(this));
}
