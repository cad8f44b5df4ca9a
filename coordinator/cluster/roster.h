// Which of the workers that have joined may serve: those that hold the service's one model, and
// that their peers can reach. The rest are kept out, and stay joined. It reads no clock.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/cluster/warnings.h"
#include "ringattn/internal/cluster.pb.h"

namespace ringattn::coordinator {

// For one thread at a time.
class Roster {
 public:
  explicit Roster(int expected_ranks) : expected_ranks_(expected_ranks) {}

  void Add(const internal::Hello& hello);
  void Remove(int rank) { entries_.erase(rank); }

  // Null if the workers have none.
  const std::shared_ptr<const internal::ServedModel>& model() const { return model_; }

  // Whether the rank belongs in the next epoch. One on trial does, but is yet to prove itself.
  bool Admits(int rank) const;
  bool OnTrial(int rank) const { return entries_.at(rank).on_trial; }
  bool Serves(int rank) const { return Admits(rank) && !OnTrial(rank); }

  // Turns to the model that the most workers hold, and says whether that is a change. Once an epoch
  // has been up, that takes more than half of all ranks, or the loss of every worker of the old
  // one.
  bool ChooseModel();

  // For the `reason` that FindFaults gave, after an attempt that `took` so long.
  void KeepOut(int rank, const std::string& reason, absl::Duration took, absl::Time now);

  // Puts the next rank or host on trial, if its time has come while an epoch is `up`, or at once
  // if no rank is left.
  void StartTrial(bool up, absl::Time now);

  // An epoch is up, with these members.
  void Connected(const std::vector<int>& members, absl::Time now);

  // Why each rank that does not serve is kept out.
  std::vector<RankWarning> Warnings() const;

 private:
  struct Entry {
    std::string host;
    std::shared_ptr<const internal::ServedModel> model;  // Equal models are one pointer.
    std::string fault;                                   // Empty unless it failed to connect.
    int failures = 0;                                    // In a row.
    absl::Time retry_at;
    bool on_trial = false;
  };

  const int expected_ranks_;
  std::map<int, Entry> entries_;
  std::shared_ptr<const internal::ServedModel> model_;
  bool was_up_ = false;
  absl::Time next_trial_at_;
};

}  // namespace ringattn::coordinator
