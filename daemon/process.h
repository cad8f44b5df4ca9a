// How a daemon starts, how it is asked to stop, and how it ends.
#pragma once

#include "absl/status/status.h"

namespace ringattn::daemon {

inline constexpr char kVersion[] = RINGATTN_VERSION;

// Makes SIGTERM and SIGINT end the process at once with status 0, and ignores SIGPIPE.
void HandleSignals();

// Debian builds abseil with its checks on, so every lock, gRPC's too, would enter a global graph.
void SkipDeadlockChecks();

// From now on those signals only set StopRequested.
void DeferStop();
bool StopRequested();

// Ends the process without unwinding: with 0 if `status` is OK, and otherwise with its message as
// the last line and 2 for bad input or 1 for anything else.
[[noreturn]] void Exit(const absl::Status& status);

}  // namespace ringattn::daemon
