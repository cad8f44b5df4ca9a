// The worker's side of one task's conversation.
#pragma once

#include <memory>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "ringattn/internal/cluster.pb.h"
#include "ringattn/transports/transport.h"
#include "worker/rank.h"
#include "worker/tasks/task.h"

namespace ringattn::worker {

class TaskStream {
 public:
  virtual ~TaskStream() = default;
  virtual bool Read(internal::TaskCommand& command) = 0;
  virtual bool Write(const internal::TaskReply& reply) = 0;
  // Waits until the coordinator has read it all, or the stream is cancelled.
  virtual void Finish() = 0;
};

// An epoch's transport, as its tasks borrow it.
struct Ring {
  Ring(std::string id, internal::Transport& connected, std::vector<int> ranks)
      : epoch(std::move(id)), transport(connected), members(std::move(ranks)) {}

  std::string epoch;
  internal::Transport& transport;
  std::vector<int> members;  // In the order of the transport's ranks.
  absl::Mutex turn;          // Held by the task that computes, also while it steps aside.
  // Tasks that ended the epoch by failing. Until the transport is gone it may still write to their
  // memory, which a job on one rank must not get meanwhile.
  std::vector<std::unique_ptr<Task>> failed;
};

// Says whether the stream can carry another task. `ring` is null unless the task names its epoch.
// After `stop` the task skips its arithmetic. Ends the process if it leaves the device broken.
bool RunTask(Rank& rank, const internal::Task& task, Ring* ring, TaskStream& stream,
             const std::stop_token& stop);

}  // namespace ringattn::worker
