// One attempt at a job: its ranks, from their reservation to their last byte of output.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "coordinator/cluster.h"
#include "coordinator/scheduling/precision.h"
#include "ringattn/plan/sharding.h"
#include "ringattn/plan/valid_spec.h"

namespace ringattn::coordinator {

struct GangRequest {
  const internal::ValidSpec& spec;  // Exact: each attempt decides anew whether it runs in 8 bits.
  const v1::Execution& execution;
  std::vector<int> cp_group;
  Work work;
  BytesOfRank bytes;
  int ring_share = 0;  // As a JobShape's.
  std::string job;     // Its id, for the logs.
  // If set, the job has no ring to plan: this replaces `bytes`, and every live rank is worth
  // having.
  std::function<absl::StatusOr<Placement>(const Epoch&, int ranks)> place;
  bool resident = false;  // As in Demand.
};

// Used by one thread, in the order of its methods. Once a rank is lost, each returns UNAVAILABLE.
// Ranks are numbered within the job.
class Attempt {
 public:
  // Waits for room. `request` outlives the attempt.
  static absl::StatusOr<std::unique_ptr<Attempt>> Assemble(Cluster& cluster,
                                                        const GangRequest& request,
                                                        CancelCheck cancelled);
  // Frees the ranks' memory.
  ~Attempt();

  int size() const { return static_cast<int>(reservation_.ranks.size()); }
  const internal::Layout& layout() const { return layout_; }
  const std::vector<int>& ranks() const { return reservation_.ranks; }

  // For any thread. False once a rank is lost, or has failed.
  bool intact() const { return lines_->status().ok(); }

  // From now on the client may set the pace, so other jobs need not queue behind this one.
  void ReleaseSlot() { reservation_.slot.reset(); }

  // Fills in the ranks, the layout, the kernel and the precision.
  absl::Status Assign(int rank, internal::Task task);
  absl::Status Send(int rank, const internal::TaskCommand& command);
  absl::StatusOr<internal::TaskReply> Expect(int rank, internal::TaskReply::KindCase kind);

  // Waits until every rank has its inputs and memory, and gives the number of slices.
  absl::StatusOr<int> AwaitReady();

  // Does that, and then runs all slices. Between steps the job can be cancelled, other jobs take
  // their turns, and `progress` is called.
  absl::StatusOr<std::vector<internal::Computed>> Compute(
      const std::function<absl::Status(int done, int slices)>& progress);

  // Appends the next `bytes` of a rank's output.
  absl::Status Read(int rank, int64_t bytes, std::string& to);

  // Checks that no output is left over, and says what ran.
  absl::StatusOr<v1::Report> Finish();

 private:
  struct Output {
    std::string bytes;
    size_t used = 0;
  };

  Attempt(Cluster& cluster, const GangRequest& request, CancelCheck cancelled, Reservation reservation,
       const internal::Layout& layout, absl::Time start);

  absl::StatusOr<std::vector<internal::Computed>> Step(int slices);
  absl::Time Deadline() const;
  double Lap();  // The milliseconds since the last lap.

  Cluster& cluster_;
  const GangRequest& request_;
  const CancelCheck cancelled_;
  Reservation reservation_;
  const internal::Layout layout_;
  const Precision precision_;
  const std::string task_;
  const std::shared_ptr<TaskLines> lines_;
  const std::stop_callback<std::function<void()>> on_epoch_end_;
  std::vector<Output> outputs_;
  std::vector<v1::Kernel> kernels_;
  const absl::Time placed_ = absl::Now();
  absl::Time lap_start_;
  v1::Timings timings_;
  bool finished_ = false;
};

}  // namespace ringattn::coordinator
