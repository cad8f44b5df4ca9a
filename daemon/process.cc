#include "daemon/process.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"

namespace ringattn::daemon {
namespace {

std::atomic<bool> stop_is_deferred = false;
std::atomic<bool> stop_is_requested = false;

// A handler rather than sigwait, since OpenBLAS starts threads before main can block a signal.
void OnStopSignal(int) {
  if (!stop_is_deferred) _exit(0);
  stop_is_requested = true;
}

}  // namespace

void HandleSignals() {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGTERM, OnStopSignal);
  std::signal(SIGINT, OnStopSignal);
}

void SkipDeadlockChecks() { absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore); }

void DeferStop() { stop_is_deferred = true; }

bool StopRequested() { return stop_is_requested; }

void Exit(const absl::Status& status) {
  std::fflush(stdout);
  if (status.ok()) std::_Exit(0);
  std::fprintf(stderr, "error: %s\n", absl::StrCat(status.message()).c_str());
  const bool bad_input = absl::IsInvalidArgument(status) || absl::IsNotFound(status) ||
                         absl::IsFailedPrecondition(status) || absl::IsUnimplemented(status) ||
                         absl::IsUnauthenticated(status);
  std::_Exit(bad_input ? 2 : 1);
}

}  // namespace ringattn::daemon
