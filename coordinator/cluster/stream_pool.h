// The workers' streams of tasks. They stay open between tasks, so a job seldom waits for one.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "coordinator/cluster/task_channel.h"
#include "coordinator/scheduling/epoch.h"
#include "coordinator/scheduling/lease.h"

namespace ringattn::coordinator {

class StreamPool {
 public:
  // Asks a rank to open a stream with this name.
  using Opener = std::function<void(int rank, const std::string& stream)>;

  // Takes a stream's next reply, or nothing if the stream is lost, and says whether the stream goes
  // on. It may wait for the job to read.
  using ReplyTaker = std::function<bool(std::optional<internal::TaskReply>)>;

  explicit StreamPool(Opener open) : open_(std::move(open)) {}

  // Gives the channel a stream to each of its ranks, now or once the rank has opened one. `memory`
  // is kept until every rank has freed its task.
  void Connect(const std::shared_ptr<const Epoch>& epoch,
               const std::shared_ptr<TaskChannel>& channel, const Lease& memory);

  // For a new stream, whose first reply names it. It must last until the result says that it ends.
  ReplyTaker Serve(TaskStream& stream);

  // The worker has closed this stream, and freed its task.
  void Closed(const std::string& name);

  // For when a worker has gone, and so will close none of its streams.
  void DropDeparted();

 private:
  struct Assignment {
    std::shared_ptr<TaskChannel> channel;  // Null while the stream has no task.
    int index = 0;
    Lease memory;
  };

  struct Entry {
    int rank = 0;
    std::stop_token departure;
    TaskStream* stream = nullptr;  // While it is open.
    Assignment task;
  };

  // All say whether the stream goes on. Adopt sets `entry` if the name is one that is awaited.
  bool Adopt(TaskStream& stream, const std::string& name, std::shared_ptr<Entry>& entry);
  bool Relay(Entry& entry, internal::TaskReply reply);
  bool MakeIdle(Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void Cancel(Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DropDepartedLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Opener open_;
  absl::Mutex mutex_;                                           // Also guards each entry.
  std::shared_ptr<const Epoch> epoch_ ABSL_GUARDED_BY(mutex_);  // Of the last Connect.
  int64_t opened_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<std::string, std::shared_ptr<Entry>> entries_ ABSL_GUARDED_BY(mutex_);
  std::map<int, std::vector<Entry*>> idle_ ABSL_GUARDED_BY(mutex_);  // By rank.
};

}  // namespace ringattn::coordinator
