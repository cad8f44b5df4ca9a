// Which jobs may compute.
//
// A rank shares its time among the jobs that it has been told to compute, so only a few may have a
// turn there at once, or all would finish late. Jobs that use the ring have it one at a time. Turns
// that share a rank are granted in one order, so two rings never wait on each other.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "coordinator/scheduling/fair_queue.h"
#include "coordinator/scheduling/lease.h"

namespace ringattn::coordinator {

// For any thread. It outlives its leases.
class Turns {
 public:
  // A turn waits only for those in its own lane.
  enum class Lane {
    kRing,
    kLong,   // More than a slice.
    kShort,  // So that long ones cannot keep these out.
  };

  // The Places of a lane that is not the ring's, on one rank.
  static constexpr int kAtOnce = 3;

  absl::StatusOr<Lease> Take(Lane lane, std::span<const int> ranks, const Flow& flow,
                             const CancelCheck& cancelled);

  // Ends the waits of callers that have gone.
  void WakeCancelled();

 private:
  struct Turn {
    const CancelCheck* cancelled = nullptr;  // Until it is granted.
    std::vector<int> ranks;
    bool granted = false;
    absl::CondVar wake;
  };

  void Grant(Lane lane) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  std::map<Lane, FairQueue<Turn>> lanes_ ABSL_GUARDED_BY(mutex_);  // Held and wanted.
};

}  // namespace ringattn::coordinator
