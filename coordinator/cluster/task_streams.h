// Connects the Work streams that workers open to the jobs that wait for them.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "ringattn/internal/cluster.pb.h"

namespace ringattn::coordinator {

// One thread may read while another writes. Cancel ends both, from any thread.
class TaskStream {
 public:
  virtual ~TaskStream() = default;
  virtual bool Read(internal::TaskReply& reply) = 0;
  virtual bool Write(const internal::TaskCommand& command) = 0;
  virtual void Cancel() = 0;
};

// The streams of one task, by index into its ranks. The first failure on any ends every wait.
class TaskLines {
 public:
  explicit TaskLines(std::vector<int> ranks) : ranks_(std::move(ranks)), lines_(ranks_.size()) {}

  // For the job's thread. Send's deadline is for the rank to open its stream.
  absl::Status Send(int index, const internal::TaskCommand& command, absl::Time deadline);
  absl::StatusOr<internal::TaskReply> Receive(int index, absl::Time deadline);

  void Fail(const absl::Status& status);
  absl::Status status() const;

  // For the stream's thread: passes on replies until the rank is done or the task has failed.
  void Serve(int rank, TaskStream& stream);

 private:
  struct Line {
    TaskStream* stream = nullptr;
    bool attached = false;
    bool writing = false;
    std::deque<internal::TaskReply> replies;
  };

  // The task's failure, or OK once `ready` holds.
  template <typename Ready>
  absl::Status Await(int index, absl::Time deadline, Ready ready)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FailLocked(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Relay(int index, TaskStream& stream);

  const std::vector<int> ranks_;
  mutable absl::Mutex mutex_;
  std::vector<Line> lines_ ABSL_GUARDED_BY(mutex_);
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

class Switchboard {
 public:
  void Add(const std::string& task, std::shared_ptr<TaskLines> lines);
  void Remove(const std::string& task);

  // Returns when the stream is finished with.
  void Serve(TaskStream& stream);

 private:
  absl::Mutex mutex_;
  std::map<std::string, std::shared_ptr<TaskLines>> tasks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringattn::coordinator
