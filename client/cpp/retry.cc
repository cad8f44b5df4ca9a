#include "client/cpp/retry.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <random>

#include "absl/strings/match.h"

namespace ringattn::client {
namespace {

constexpr absl::Duration kOutage = absl::Minutes(1);  // For a call without a timeout.
// Enough for the coordinator to learn of a lost rank, too.
constexpr absl::Duration kFirstDelay = absl::Milliseconds(100);
constexpr absl::Duration kMaxDelay = absl::Milliseconds(500);
// A job may be what kills the service. An attempt has run if it lasted this long, or had ranks.
constexpr absl::Duration kRunTime = absl::Seconds(1);
constexpr int kMaxLostRuns = 5;

bool HadRanks(const absl::Status& status) {
  return absl::StartsWith(status.message(), "rank ") ||
         absl::StartsWith(status.message(), "a rank") ||
         absl::StrContains(status.message(), "its ranks");
}

}  // namespace

bool IsUnreachable(const absl::Status& status) {
  return absl::IsUnavailable(status) && (absl::StartsWith(status.message(), "failed to connect") ||
                                         absl::StartsWith(status.message(), "errors resolving") ||
                                         absl::StartsWith(status.message(), "DNS resolution"));
}

Retry::Retry(const CallOptions& options)
    : options_(options), deadline_(attempt_began_ + options.timeout) {}

bool Retry::Wait(const absl::Status& status, bool is_local) {
  const absl::Time now = absl::Now();
  const bool was_long = now - attempt_began_ >= kRunTime && !IsUnreachable(status);
  if (was_long || is_local || HadRanks(status)) ++lost_runs_;
  if (was_long || failures_ == 0) {
    failures_ = 0;
    outage_began_ = now;
  }
  const absl::Duration limit = options_.retry_for.value_or(
      deadline_ == absl::InfiniteFuture() ? kOutage : absl::InfiniteDuration());
  // Callers that failed together do not return together.
  std::random_device random;
  const absl::Duration delay = std::min(kFirstDelay * (1 << std::min(failures_++, 8)), kMaxDelay) *
                               std::uniform_real_distribution(1.0, 1.25)(random);
  if (lost_runs_ >= kMaxLostRuns || now + delay >= std::min(deadline_, outage_began_ + limit)) {
    return false;
  }
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, options_.stop, absl::ToChronoNanoseconds(delay),
                                         [] { return false; });
  attempt_began_ = absl::Now();
  return true;
}

}  // namespace ringattn::client
