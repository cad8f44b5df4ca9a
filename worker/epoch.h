// One membership as a worker sees it: a transport, which it lends to tasks.
#pragma once

#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "ringattn/internal/cluster.pb.h"
#include "ringattn/transports/transport.h"
#include "worker/peers.h"
#include "worker/rank.h"
#include "worker/task_streams.h"

namespace ringattn::worker {

// Its methods are for one thread.
class Epoch {
 public:
  // Starts to connect, and tells the coordinator how that went, and of any link that breaks later.
  Epoch(Rank& rank, CoordinatorLink& link, TaskStreams& tasks, const internal::FormEpoch& form);

  // Aborts the transport and the tasks that use it, and waits for them. Ends the process if they
  // hang, or if they leave the device broken.
  ~Epoch();

  const std::string& id() const { return id_; }

  void Deliver(const internal::Offers& offers);

 private:
  void Connect(const internal::FormEpoch& form);
  absl::Status OpenTransport(const internal::FormEpoch& form, internal::Formed& formed);
  void ReportCutOff(const std::vector<int>& peers);
  absl::StatusOr<std::vector<std::string>> Rendezvous(std::string own);
  bool HasNews() const { return offers_ || ended_; }
  internal::Transport* transport();

  Rank& rank_;
  CoordinatorLink& link_;
  TaskStreams& tasks_;
  const std::string id_;
  const std::vector<int> members_;
  std::stop_source stop_;

  absl::Mutex mutex_;
  std::optional<std::vector<std::string>> offers_ ABSL_GUARDED_BY(mutex_);
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  std::unique_ptr<internal::Transport> transport_ ABSL_GUARDED_BY(mutex_);

  std::optional<Peers> peers_;  // For the connector, which goes on to watch them.
  std::optional<Ring> ring_;
  std::jthread connector_;
};

}  // namespace ringattn::worker
