// When a call that is safe to repeat is made again. The Python SDK follows the same rules.
#pragma once

#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "ringattn/client.h"

namespace ringattn::client {

// Whether gRPC's own error says that nothing answers at the address.
bool IsUnreachable(const absl::Status& status);

// One call's deadline, and its failures so far.
class Retry {
 public:
  explicit Retry(const CallOptions& options);

  absl::Time deadline() const { return deadline_; }

  // After an attempt that got UNAVAILABLE, waits until the next is due. False if there is to be
  // none. `is_local` is for a fault of the client's own connection to a rank.
  bool Wait(const absl::Status& status, bool is_local);

 private:
  const CallOptions& options_;
  absl::Time attempt_began_ = absl::Now();
  const absl::Time deadline_;
  absl::Time outage_began_;
  int failures_ = 0;
  int lost_runs_ = 0;
};

}  // namespace ringattn::client
