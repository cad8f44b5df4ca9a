// One attempt's conversation with its ranks, over a stream to each.
#pragma once

#include <deque>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "ringattn/internal/cluster.pb.h"

namespace ringattn::coordinator {

// Cancel ends a write, and the stream's replies, from any thread.
class TaskStream {
 public:
  virtual ~TaskStream() = default;
  virtual bool Write(const internal::TaskCommand& command) = 0;
  virtual void Cancel() = 0;
};

// Ranks are given by their index in the job. The first failure on any ends every wait, and cancels
// every stream whose task is not done.
class TaskChannel {
 public:
  explicit TaskChannel(std::vector<int> ranks) : ranks_(std::move(ranks)), ends_(ranks_.size()) {}

  const std::vector<int>& ranks() const { return ranks_; }

  // For the job's thread. Send's deadline is for the rank to open its stream.
  absl::Status Send(int index, const internal::TaskCommand& command, absl::Time deadline);
  absl::StatusOr<internal::TaskReply> Receive(int index, absl::Time deadline);
  // Whether Receive would now return at once. It waits for that, but not past `until`.
  bool AwaitReply(int index, absl::Time until);
  // Returns once there is a reply, or at `until`, without ever sleeping.
  void SpinForReply(int index, absl::Time until) const;

  void Fail(const absl::Status& status);
  absl::Status status() const;

  // For the pool of streams. Both are false if the channel has failed. A stream is in use from a
  // successful Attach until Deliver fails, or has taken a reply that is done.
  bool Attach(int index, TaskStream& stream);
  bool Deliver(int index, internal::TaskReply reply);

 private:
  struct End {
    TaskStream* stream = nullptr;
    bool writing = false;
    std::deque<internal::TaskReply> replies;
  };

  // The channel's failure, or OK once `ready` holds.
  template <typename Ready>
  absl::Status Await(int index, absl::Time deadline, Ready ready)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FailLocked(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::vector<int> ranks_;
  mutable absl::Mutex mutex_;
  std::vector<End> ends_ ABSL_GUARDED_BY(mutex_);
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringattn::coordinator
