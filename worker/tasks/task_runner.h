// The worker's side of a Work stream.
#pragma once

#include <span>
#include <string>

#include "ringattn/internal/cluster.pb.h"
#include "ringattn/transports/transport.h"
#include "worker/rank.h"

namespace ringattn::worker {

class TaskStream {
 public:
  virtual ~TaskStream() = default;
  virtual bool Read(internal::TaskCommand& command) = 0;
  virtual bool Write(const internal::TaskReply& reply) = 0;
  // Waits until the coordinator has read it all, or the stream is cancelled.
  virtual void Finish() = 0;
};

// Runs the task that the stream brings, and frees it. `members` are the ranks of `transport`.
// Ends the process if the task leaves the device broken.
void RunTask(const std::string& id, Rank& rank, internal::Transport& transport,
             std::span<const int> members, TaskStream& stream);

}  // namespace ringattn::worker
