// Which workers are alive, and the epochs that connect them. It has no thread and reads no clock.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "coordinator/cluster/roster.h"
#include "coordinator/scheduling/scheduler.h"
#include "ringattn/internal/cluster.pb.h"

namespace ringattn::coordinator {

// A worker's Join stream. Neither method blocks.
class WorkerLink {
 public:
  virtual ~WorkerLink() = default;
  virtual void Send(const internal::CoordinatorMessage& message) = 0;
  virtual void Close() = 0;
};

struct MembershipOptions {
  int ranks = 1;
  absl::Duration heartbeat_timeout = absl::Seconds(10);
  // How long running jobs may delay a worker that joins or leaves.
  absl::Duration grace = absl::Seconds(10);
  // How long a restarted coordinator waits for all its workers before it starts with some.
  absl::Duration regroup = absl::Seconds(5);
  // How long an epoch's members may take to connect, and to measure their rates.
  absl::Duration connect_timeout = absl::Minutes(2);
};

class Membership {
 public:
  struct History {
    int64_t disconnected = 0;  // Ranks, as is the next.
    int64_t stalled = 0;
    int64_t recoveries = 0;  // Epochs that came up after a failure.
  };

  Membership(const MembershipOptions& options, Scheduler& scheduler);

  // `link` is used until Leave. `address` is where the worker dialled from.
  absl::Status Join(const internal::Hello& hello, const std::string& address, WorkerLink& link,
                    absl::Time now);
  void Receive(int rank, const WorkerLink& link, const internal::WorkerMessage& message,
               absl::Time now);
  void Leave(int rank, const WorkerLink& link);

  // Call often. Finds workers that have stalled or cannot connect, and starts the next epoch when
  // one is due.
  void Tick(absl::Time now);

  // Ends `epoch`, if it is still the current one, because its transport cannot be trusted.
  void Abandon(const std::string& epoch, const std::string& cause);

  // Both do nothing unless `rank` is live.
  void OpenStream(int rank, const std::string& stream);
  void StopTask(int rank, const std::string& job);

  // Ends every worker's stream, and refuses new ones.
  void Close();

  int expected_ranks() const { return options_.ranks; }
  const std::string& incarnation() const { return incarnation_; }
  bool ready() const;
  v1::ServiceStatus Describe() const;
  History history() const;

  DeviceKind device() const;

  // Where a rank dialled from. Loopback if it is not live.
  std::string AddressOf(int rank) const;

  // UNAVAILABLE until a worker has joined, and FAILED_PRECONDITION if the workers have none.
  absl::StatusOr<std::shared_ptr<const internal::ServedModel>> model() const;

 private:
  enum class Phase {
    kDown,      // There is no epoch.
    kForming,   // Its members are connecting.
    kUp,        // It takes jobs.
    kRetiring,  // The jobs that need it are finishing, so that the membership can change.
  };

  struct Worker {
    WorkerLink* link = nullptr;
    v1::Rank description;
    std::string address;
    absl::Time last_heard;
    std::vector<std::string> warnings;  // Of its Hello.
    bool leaving = false;
    bool member = false;  // Of the current epoch.
    std::optional<std::string> offer;
    std::optional<internal::Formed> formed;
    std::stop_source departure;
  };

  void Tell(int rank, const internal::CoordinatorMessage& message);
  absl::Status CheckHello(const internal::Hello& hello) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void MoveTo(Phase phase) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Retire() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndEpoch(const std::string& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void BeginEpoch(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RemoveStalled(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Remove(int rank, const std::string& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void JudgeFailure(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ShareOffers() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnFormed(int rank, const internal::Formed& formed, absl::Time now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const MembershipOptions options_;
  const std::string incarnation_;
  Scheduler& scheduler_;

  mutable absl::Mutex mutex_;
  std::map<int, Worker> workers_ ABSL_GUARDED_BY(mutex_);
  Roster roster_ ABSL_GUARDED_BY(mutex_){options_.ranks};     // It has the same ranks.
  std::optional<DeviceKind> device_ ABSL_GUARDED_BY(mutex_);  // Once a worker has joined.
  std::string asked_transport_ ABSL_GUARDED_BY(mutex_);
  std::string transport_ ABSL_GUARDED_BY(mutex_);
  Phase phase_ ABSL_GUARDED_BY(mutex_) = Phase::kDown;
  int64_t epochs_ ABSL_GUARDED_BY(mutex_) = 0;
  std::string epoch_ ABSL_GUARDED_BY(mutex_);
  std::stop_source epoch_end_ ABSL_GUARDED_BY(mutex_);
  // Measured once, so that a lost rank changes no strategy, and again only if more ranks come.
  internal::Hardware hardware_ ABSL_GUARDED_BY(mutex_);
  size_t measured_ranks_ ABSL_GUARDED_BY(mutex_) = 0;
  bool was_up_ ABSL_GUARDED_BY(mutex_) = false;
  bool recovering_ ABSL_GUARDED_BY(mutex_) = false;
  History history_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Time last_tick_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  // From when an epoch may form at all, may form without every rank, and must stop retiring.
  absl::Time retry_at_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::Time partial_at_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  absl::Time retire_by_ ABSL_GUARDED_BY(mutex_);
  // When the epoch began to form, and when it has failed unless it is up.
  absl::Time forming_since_ ABSL_GUARDED_BY(mutex_);
  absl::Time form_by_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringattn::coordinator
