// Admission, and the ranks' memory.
//
// A job first gets a Reservation: memory on some ranks, which it keeps while its tensors come and
// go. It computes only during a turn (turns.h), so a job that waits for its client keeps no rank
// from computing. Clients that wait for room get it in fair shares.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "coordinator/scheduling/fair_queue.h"
#include "coordinator/scheduling/lease.h"
#include "coordinator/scheduling/placement.h"
#include "coordinator/scheduling/quota.h"
#include "coordinator/scheduling/requester.h"

namespace ringattn::coordinator {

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
  absl::StatusOr<Lease> Enter(
      const std::shared_ptr<Requester>& requester = std::make_shared<Requester>());
  // A place for one more thread of a call, or null unless more than half of the places are free.
  Lease EnterIfSpare() { return calls_.TakeIfSpare(1); }

  // Waits for room. A job that waits for missing ranks holds up no other. Short calls, which take
  // no slot, and the first job whose flow lacks one overtake where that cannot keep the next job
  // from its memory. A context keeps its memory indefinitely, so no job waits for that.
  absl::StatusOr<Reservation> Reserve(
      const Job& job, const CancelCheck& cancelled,
      const std::shared_ptr<Requester>& requester = std::make_shared<Requester>());

  // Ends the waits of callers that have gone.
  void WakeCancelled();

  // Call often. Takes from stalled clients what others wait for: first a slot, and then memory.
  void Tick(absl::Time now);

  // Whether to end the epoch now, and lose the `leaving` ranks, would interrupt a job that is worth
  // waiting for.
  bool WouldInterrupt(std::span<const int> leaving, absl::Time now) const;

  Counts counts() const;
  std::shared_ptr<const Epoch> epoch() const;

 private:
  // A reservation, for as long as any of its leases lasts.
  struct Holding {
    // Whether it has not ended there with its epoch, or with the rank.
    bool IsOn(int rank) const;
    bool IsRunning() const;

    std::shared_ptr<const Epoch> epoch;
    std::vector<int> ranks;
    std::shared_ptr<Requester> requester;
    Flow flow;
    int64_t bytes = 0;
    bool in_ring = false;
    bool resident = false;
    bool overtaking = false;
    bool claim = true;  // These three are true until the lease of that name ends.
    bool memory = true;
    bool slot = true;
  };
  struct Load {
    int jobs = 0;
    Places slots;
    int64_t bytes = 0;
    int64_t overtaking_bytes = 0;  // Of `bytes`, as is the next.
    int64_t resident_bytes = 0;
  };
  struct Waiter {
    Flow flow() const { return {requester->client(), job.execution.priority()}; }

    const Job& job;
    const CancelCheck& cancelled;
    const std::shared_ptr<Requester>& requester;
    std::shared_ptr<const Epoch> epoch;  // The one that the placement was chosen for.
    int64_t resident_changes = 0;        // As they were then.
    std::optional<Placement> placement;  // Empty while the epoch cannot take the job.
    absl::CondVar wake;  // Its own, so that a long queue does not stir whenever a job ends.
  };

  absl::StatusOr<Reservation> WaitForRoom(Waiter& waiter) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Why the epoch cannot take the job, if it cannot.
  absl::Status PlaceOnEpoch(Waiter& waiter) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::map<int, Load> Loads() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // What `job` could have of a rank, were all jobs to end.
  int64_t Budget(const Job& job, int rank, const Load& load) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  Waiter* Next() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // The first whose flow has no slot on some rank that the job may use.
  Waiter* FirstWithoutSlot() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void WakeNext() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<int> FindRoom(const Waiter& waiter, bool needs_slot) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  Reservation Hold(const Waiter& waiter, const std::vector<int>& ranks)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool WaitsForMemory(const Holding& holding) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const SchedulerOptions options_;
  Quota calls_{options_.max_calls, "--max-calls"};
  mutable absl::Mutex mutex_;
  std::shared_ptr<const Epoch> epoch_ ABSL_GUARDED_BY(mutex_);
  std::list<Holding> holdings_ ABSL_GUARDED_BY(mutex_);
  FairQueue<Waiter> waiters_ ABSL_GUARDED_BY(mutex_);
  int64_t resident_changes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ringattn::coordinator
