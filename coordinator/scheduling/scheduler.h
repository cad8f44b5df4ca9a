// Admission, placement and the order of all work.
//
// A job first gets a Reservation: memory on some ranks, which it keeps while its tensors come and
// go. It computes only during a Turn, which excludes every other turn from those ranks. Turns that
// share a rank are granted in one order, so two jobs never wait on each other's ranks, and a job
// that waits for its client keeps no rank from computing. A job on one rank waits on no other, so
// a small Encode there needs no turn: it queues on the rank itself.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "coordinator/scheduling/placement.h"

namespace ringattn::coordinator {

// Not OK once the caller has stopped waiting. Any thread may ask.
using CancelCheck = std::function<absl::Status()>;

// How often a caller that waits checks for what WakeCancelled is not called for. A long queue would
// otherwise spend its host's time on that.
inline absl::Duration CancelPollPeriod(size_t waiting) {
  return absl::Milliseconds(std::max<size_t>(50, 16 * waiting));
}

// Gives something back when its last copy is destroyed.
using Lease = std::shared_ptr<void>;

struct Reservation {
  std::shared_ptr<const Epoch> epoch;
  std::vector<int> ranks;
  std::optional<Placement> placement;
  // Counts the job as running, or a context as resident, for as long as its caller wants it.
  Lease claim;
  // Lasts until the ranks have freed the job's memory, which may be a little later.
  Lease memory;
  // Its place among the few jobs that line up for each rank, which keeps the rest in the queue
  // until it is clear which ranks are free first. A job gives it up before it waits for its client.
  Lease slot;
};

struct SchedulerOptions {
  int64_t max_calls = 1024;  // Queued and running together.
  int slots_per_rank = 4;
  absl::Duration outage = absl::Seconds(30);  // How long a job waits while too few ranks are up.
};

// It outlives its leases.
class Scheduler {
 public:
  struct Counts {
    int calls = 0;
    int queued = 0;
    int running = 0;
  };

  explicit Scheduler(const SchedulerOptions& options) : options_(options) {}

  // Places jobs on `epoch` from now on, or none if it is null.
  void SetEpoch(std::shared_ptr<const Epoch> epoch);

  // Refuses new calls, and fails those that wait for missing ranks.
  void Drain();

  // One call's place in the service, or RESOURCE_EXHAUSTED at once.
  absl::StatusOr<Lease> Enter();
  // A place for one more thread of a call, or null unless more than half of the places are free.
  Lease EnterIfSpare();

  // Waits for room, first come first served. A job that waits for missing ranks holds up no other.
  // Short calls take no slot, and overtake where that cannot keep the next job from its memory. A
  // context keeps its memory indefinitely, so no job waits for that.
  absl::StatusOr<Reservation> Reserve(const Job& job, const CancelCheck& cancelled);

  absl::StatusOr<Lease> TakeTurn(const Reservation& reservation, const CancelCheck& cancelled);

  // Ends the waits of callers that have gone.
  void WakeCancelled();

  Counts counts() const;
  std::shared_ptr<const Epoch> epoch() const;

 private:
  struct Load {
    int jobs = 0;
    int slots = 0;
    int64_t bytes = 0;
    int64_t short_bytes = 0;  // Of `bytes`, as is the next.
    int64_t resident_bytes = 0;
  };
  struct Waiter {
    const CancelCheck* cancelled = nullptr;
    bool may_overtake = false;
    std::shared_ptr<const Epoch> epoch;  // The one that the placement was chosen for.
    int64_t resident_changes = 0;        // As they were then.
    std::optional<Placement> placement;  // Empty while the epoch lacks ranks that the job needs.
    absl::CondVar wake;  // Its own, so that a long queue does not stir whenever a job ends.
  };
  struct Turn {
    const CancelCheck* cancelled = nullptr;  // Until it is granted.
    std::vector<int> ranks;
    bool granted = false;
    absl::CondVar wake;
  };

  absl::StatusOr<Reservation> WaitForRoom(const Job& job, const CancelCheck& cancelled,
                                          Waiter& waiter) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // What `job` could have of a rank, were all jobs to end.
  int64_t Budget(const Job& job, int rank) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Waiter* Next() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WakeNext() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<int> FindRoom(const Job& job, const Waiter& waiter)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Lease AddLoad(const std::vector<int>& ranks, const Load& load)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void GrantTurns() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Calls `release` under the lock.
  Lease MakeLease(std::function<void()> release);

  const SchedulerOptions options_;
  mutable absl::Mutex mutex_;
  std::shared_ptr<const Epoch> epoch_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<const Epoch> loaded_epoch_ ABSL_GUARDED_BY(mutex_);  // That `loads_` describes.
  std::map<int, Load> loads_ ABSL_GUARDED_BY(mutex_);
  std::list<Waiter> waiters_ ABSL_GUARDED_BY(mutex_);
  std::list<Turn> turns_ ABSL_GUARDED_BY(mutex_);  // Held and wanted, oldest first.
  int calls_ ABSL_GUARDED_BY(mutex_) = 0;
  int running_ ABSL_GUARDED_BY(mutex_) = 0;  // Reservations in `loaded_epoch_`.
  int64_t resident_changes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ringattn::coordinator
