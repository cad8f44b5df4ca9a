// The worker's side of a stream of tasks.
#pragma once

#include <span>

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

// Runs the tasks that the stream brings, until it ends or one fails. `members` are the ranks of
// `transport`. Ends the process if a task leaves the device broken.
void RunTasks(Rank& rank, internal::Transport& transport, std::span<const int> members,
              TaskStream& stream);

}  // namespace ringattn::worker
