// The coordinator's tokens and certificates, which follow their files while it runs.
#pragma once

#include <functional>
#include <string>
#include <thread>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "coordinator/server/access.h"

namespace ringattn::coordinator {

// What one kind of caller must bear. For any thread.
class BearerToken {
 public:
  // An empty `token` admits everybody.
  explicit BearerToken(std::string token) : current_(std::move(token)) {}

  // The token before it stays good until `lapse`. Returns whether that was another.
  bool Replace(const std::string& token, absl::Time lapse);
  // `authorization` is the header's value.
  bool Admits(const std::string& authorization, absl::Time now) const;

 private:
  mutable absl::Mutex mutex_;
  std::string current_ ABSL_GUARDED_BY(mutex_);
  std::string previous_ ABSL_GUARDED_BY(mutex_);
  absl::Time lapse_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

// For any thread.
class Credentials {
 public:
  // A token that has been replaced stays good for `grace`.
  Credentials(const Access& first, absl::Duration grace);

  // Takes what the files hold now. If they could not be read, it keeps what it has, and warns.
  void Update(const absl::StatusOr<Access>& read, absl::Time now);
  // Updates several times a second until the thread is stopped. A slow disk holds up no call.
  std::jthread Watch(std::function<absl::StatusOr<Access>()> read);

  Access current() const;
  const BearerToken& client_token() const { return client_token_; }
  const BearerToken& worker_token() const { return worker_token_; }
  const BearerToken& metrics_token() const { return metrics_token_; }

 private:
  const absl::Duration grace_;
  BearerToken client_token_;
  BearerToken worker_token_;
  BearerToken metrics_token_;
  mutable absl::Mutex mutex_;
  Access current_ ABSL_GUARDED_BY(mutex_);
  absl::Status last_read_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringattn::coordinator
