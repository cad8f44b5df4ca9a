// One attempt at a job: its ranks, from their reservation to their last byte of output.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "coordinator/jobs/caller.h"

namespace ringattn::coordinator {

// Used by one thread, in the order of its methods. Once a rank is lost, each returns UNAVAILABLE.
// Ranks are numbered within the job.
class Attempt {
 public:
  using Progress = std::function<absl::Status(int done, int layers)>;

  // Waits for room. `job` outlives the attempt. `needed` is kept until the ranks are done with it.
  static absl::StatusOr<std::unique_ptr<Attempt>> Start(Caller caller, const Job& job,
                                                        Lease needed = nullptr);

  // Has the ranks free the job's memory.
  ~Attempt();

  int size() const { return reservation_.placement->ranks; }
  const internal::Layout& layout() const { return reservation_.placement->layout; }
  const Reservation& reservation() const { return reservation_; }

  // For any thread. False once a rank is lost, or has failed.
  bool intact() const { return channel_->status().ok(); }

  // From now on the client may set the pace, so other jobs need not queue behind this one.
  void ReleaseSlot() { reservation_.slot.reset(); }

  // Adds to `task` all that the job and its placement say.
  absl::Status Assign(int rank, internal::Task task);
  absl::Status AssignAll(const internal::Task& task);
  absl::Status Send(int rank, const internal::TaskCommand& command);
  absl::Status SendAll(const internal::TaskCommand& command);

  // The rank's latest reply if it has that part, or else its next. The caller clears the part.
  absl::StatusOr<internal::TaskReply*> Expect(int rank, bool (internal::TaskReply::*has)() const,
                                              absl::Time deadline = absl::InfiniteFuture());

  // Waits until every rank has its inputs and memory, and gives the number of layers.
  absl::StatusOr<int> AwaitReady();

  // Does that, and then runs them all. Between its turns other jobs take theirs, and `progress` is
  // called. If the caller gives up, the ranks stop within a slice.
  absl::Status Compute(const Progress& progress = nullptr);
  std::span<const internal::Computed> computed() const { return computed_; }

  // The next bytes of a rank's output.
  absl::Status Read(int rank, std::span<char> to);

  // Checks that no output is left over, and says what ran.
  absl::StatusOr<v1::Report> Finish();

 private:
  // A rank's latest reply.
  struct Latest {
    internal::TaskReply reply;
    size_t read = 0;  // Of its output.
  };

  Attempt(Caller caller, const Job& job, Reservation reservation, Lease needed, absl::Time start);

  int LayersPerTurn(int layers) const;
  absl::StatusOr<Lease> TakeTurn();
  absl::Status RunTurn(int layers);
  // `unwanted` is set if the caller gives up meanwhile.
  absl::Status AwaitRanks(int layers, absl::Time deadline, absl::Status& unwanted);
  void StopRanks();
  double Lap();  // The milliseconds since the last lap.

  const Caller caller_;
  const Job& job_;
  Reservation reservation_;
  const std::string id_;
  const std::shared_ptr<TaskChannel> channel_;
  const bool in_ring_;
  std::list<std::stop_callback<std::function<void()>>> on_loss_;
  bool at_once_ = false;  // As a Task's.
  bool benchmark_ = false;
  double busy_ms_ = 0;  // Of all its ranks together.
  std::vector<Latest> latest_;
  std::vector<internal::Computed> computed_;
  const absl::Time placed_ = absl::Now();
  absl::Time lap_start_;
  v1::Timings timings_;
  bool finished_ = false;
};

}  // namespace ringattn::coordinator
