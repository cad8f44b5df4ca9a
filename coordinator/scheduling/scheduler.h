// Admission, placement and the order of all work.
//
// A job first gets a Reservation: memory on some ranks, which it keeps while its tensors come and
// go. It computes only during a Turn, which excludes every other job from those ranks. Turns that
// share a rank are granted in one order, so two jobs never wait on each other's ranks, and a job
// that waits for its client keeps no rank from computing.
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

struct Demand {
  int cp_size = 0;         // 0: the scheduler chooses.
  std::vector<int> group;  // If not empty, exactly these ranks.
  // How many of the epoch's ranks the job is worth. It gets more if it does not fit on those.
  std::function<int(const Epoch&)> worth;
  // The most that any one rank needs, or why so many ranks will not do.
  std::function<absl::StatusOr<int64_t>(const Epoch&, int ranks)> bytes;
  bool brief = false;  // As in Work.
  // It keeps its memory indefinitely, so no job waits for that, and it does not count as running.
  bool resident = false;
};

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

  // Waits for room, first come first served. A job that waits for missing ranks holds up no other.
  // Brief work takes no slot, and overtakes where that cannot keep the next job from its memory.
  absl::StatusOr<Reservation> Reserve(const Demand& demand, const CancelCheck& cancelled);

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
    int64_t brief_bytes = 0;  // Of `bytes`, as is the next.
    int64_t resident_bytes = 0;
  };
  struct Waiter {
    const CancelCheck* cancelled = nullptr;
    std::shared_ptr<const Epoch> epoch;  // The one that `ranks` and `bytes` were chosen for.
    int64_t resident_changes = 0;        // As they were then.
    int ranks = 0;                       // 0 while the epoch lacks some that it needs.
    int64_t bytes = 0;
    absl::CondVar wake;  // Its own, so that a long queue does not stir whenever a job ends.
  };
  struct Turn {
    const CancelCheck* cancelled = nullptr;  // Until it is granted.
    std::vector<int> ranks;
    bool granted = false;
    absl::CondVar wake;
  };

  absl::StatusOr<Reservation> WaitForRoom(const Demand& demand, const CancelCheck& cancelled,
                                          Waiter& waiter) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // What `demand` could have of a rank, were all jobs to end.
  int64_t Budget(const Demand& demand, int rank) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Waiter* Next() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WakeNext() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<int> FindRoom(const Demand& demand, const Waiter& waiter)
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
