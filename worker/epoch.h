// One membership as a worker sees it: a transport, and the tasks that use it.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "ringattn/internal/cluster.pb.h"
#include "ringattn/transports/transport.h"
#include "worker/rank.h"
#include "worker/tasks/task_runner.h"

namespace ringattn::worker {

// For any thread.
class CoordinatorLink {
 public:
  virtual ~CoordinatorLink() = default;
  virtual void Send(const internal::WorkerMessage& message) = 0;
  // A stream that `stop` cancels.
  virtual std::unique_ptr<TaskStream> OpenStream(const std::stop_token& stop) = 0;
};

// Its methods are for one thread.
class Epoch {
 public:
  // Starts to connect, and tells the coordinator how that went.
  Epoch(Rank& rank, CoordinatorLink& link, const internal::FormEpoch& form);

  // Aborts the transport and every task, and waits for them. Ends the process if they hang, or if
  // they leave the device broken.
  ~Epoch();

  const std::string& id() const { return id_; }

  void Deliver(const internal::Offers& offers);
  // Runs its tasks on a thread of their own.
  void OpenStream(const std::string& name);

 private:
  struct StreamThread {
    std::atomic<bool> finished = false;
    std::jthread thread;
  };

  void Connect(const internal::FormEpoch& form);
  absl::StatusOr<std::vector<std::string>> Rendezvous(std::string own);
  bool HasNews() const { return offers_ || ended_; }
  internal::Transport* transport();

  Rank& rank_;
  CoordinatorLink& link_;
  const std::string id_;
  const std::vector<int> members_;
  std::stop_source stop_;

  absl::Mutex mutex_;
  std::optional<std::vector<std::string>> offers_ ABSL_GUARDED_BY(mutex_);
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  std::unique_ptr<internal::Transport> transport_ ABSL_GUARDED_BY(mutex_);

  std::list<StreamThread> streams_;
  std::jthread connector_;
};

}  // namespace ringattn::worker
