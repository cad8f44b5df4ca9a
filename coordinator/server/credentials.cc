#include "coordinator/server/credentials.h"

#include "absl/time/clock.h"
#include "daemon/log.h"
#include "daemon/secrets.h"

namespace ringattn::coordinator {
namespace {

// Kubernetes swaps a link to the files' folder, and NFS sends no events, so they are polled.
constexpr absl::Duration kReadPeriod = absl::Milliseconds(200);

}  // namespace

bool BearerToken::Replace(const std::string& token, absl::Time lapse) {
  const absl::MutexLock lock(&mutex_);
  if (token == current_) return false;
  previous_ = std::exchange(current_, token);
  lapse_ = lapse;
  return true;
}

bool BearerToken::Admits(const std::string& authorization, absl::Time now) const {
  const absl::MutexLock lock(&mutex_);
  return daemon::BearsToken(authorization, current_) ||
         (now < lapse_ && daemon::BearsToken(authorization, previous_));
}

Credentials::Credentials(const Access& first, absl::Duration grace)
    : grace_(grace),
      client_token_(first.client_token),
      worker_token_(first.worker_token),
      metrics_token_(first.metrics_token),
      current_(first) {}

void Credentials::Update(const absl::StatusOr<Access>& read, absl::Time now) {
  const absl::MutexLock lock(&mutex_);
  if (std::exchange(last_read_, read.status()) != read.status() && !read.ok()) {
    daemon::Log("warning: keeping the old tokens and certificates: ", read.status().message());
  }
  if (!read.ok()) return;
  const absl::Time lapse = now + grace_;
  if (client_token_.Replace(read->client_token, lapse)) daemon::Log("took a new token for clients");
  if (worker_token_.Replace(read->worker_token, lapse)) daemon::Log("took a new token for workers");
  if (metrics_token_.Replace(read->metrics_token, lapse)) daemon::Log("took a new metrics token");
  if (!SameTls(std::exchange(current_, *read), *read)) daemon::Log("took new TLS files");
}

std::jthread Credentials::Watch(std::function<absl::StatusOr<Access>()> read) {
  return std::jthread([this, read = std::move(read)](const std::stop_token& stop) {
    for (; !stop.stop_requested(); absl::SleepFor(kReadPeriod)) Update(read(), absl::Now());
  });
}

Access Credentials::current() const {
  const absl::MutexLock lock(&mutex_);
  return current_;
}

}  // namespace ringattn::coordinator
