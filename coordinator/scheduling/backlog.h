// The work that the service has accepted, in seconds. It refuses a call that would wait too long.
//
// To refuse a call that would have been in time is worse than to accept one that will not be, so
// where it does not know, it takes the ranks to be fast.
#pragma once

#include <array>
#include <functional>
#include <list>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "coordinator/scheduling/epoch.h"
#include "coordinator/scheduling/fair_queue.h"
#include "coordinator/scheduling/lease.h"
#include "coordinator/scheduling/requester.h"

namespace ringattn::coordinator {

// All that one call asks for.
struct Work {
  enum Kind { kAttention, kModel };

  Kind kind = kAttention;
  double flops = 0;
  v1::Priority priority = v1::PRIORITY_NORMAL;
  bool batched = false;  // It waits in the batcher's queue.
  // How often it goes through the model's weights, over all its ranks. Each may mean copying them.
  double passes = 0;
};

// For any thread. It outlives its leases.
class Backlog {
 public:
  explicit Backlog(absl::Duration longest_wait, std::function<absl::Time()> clock = absl::Now)
      : longest_wait_(longest_wait), clock_(std::move(clock)) {}

  // RESOURCE_EXHAUSTED, with a retry delay, if the work before it would make it miss its deadline
  // or wait for longer than `longest_wait`.
  absl::StatusOr<Lease> Accept(const std::shared_ptr<Requester>& requester, const Work& work);

  // An attempt has finished, and took `seconds` of all its ranks together.
  void Learn(const Work& work, double seconds);

  // Call often. `epoch` is null while there is none.
  void Tick(const Epoch* epoch);

  // Until the ranks are done with it all.
  double seconds() const;

 private:
  struct Call {
    std::shared_ptr<Requester> requester;
    Work work;
    double served = 0;  // As all seconds here, of one rank.
    // If it was judged able to wait, the seconds that a flop was then thought to take.
    double judged_at = 0;
  };

  // Sums over the recent attempts, in which the latest count most.
  struct History {
    double attempts = 0;
    double flops = 0;
    double seconds = 0;
  };

  void NoteMiss(const Call& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  double ArithmeticSeconds(const Work& work) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  double SecondsOf(const Work& work) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  double SecondsLeft(const Call& call, absl::Time now) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  double SecondsAhead(const Flow& flow, const Work& work, absl::Time now) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const absl::Duration longest_wait_;
  const std::function<absl::Time()> clock_;
  mutable absl::Mutex mutex_;
  std::list<Call> calls_ ABSL_GUARDED_BY(mutex_);
  std::array<History, 2> history_ ABSL_GUARDED_BY(mutex_);  // By Work::Kind.
  int ranks_ ABSL_GUARDED_BY(mutex_) = 1;
  double measured_flops_ ABSL_GUARDED_BY(mutex_) = 0;  // Each second, when the ranks connected.
  double copy_seconds_ ABSL_GUARDED_BY(mutex_) = 0;    // Of one pass.
  absl::Time last_refusal_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::Time last_tick_ ABSL_GUARDED_BY(mutex_) = clock_();
};

}  // namespace ringattn::coordinator
