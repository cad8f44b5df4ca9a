// A worker's streams of tasks, each on a thread of its own.
//
// They last as long as its connection to the coordinator. The end of an epoch ends only the tasks
// that use its transport, so resident contexts and jobs on one rank go on.
#pragma once

#include <list>
#include <memory>
#include <stop_token>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "ringattn/internal/cluster.pb.h"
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

// For any thread.
class TaskStreams {
 public:
  TaskStreams(Rank& rank, CoordinatorLink& link)
      : rank_(rank), link_(link), resting_bytes_(rank.device->allocated_bytes()) {}
  // Ends every task, and waits for them. Ends the process if they hang.
  ~TaskStreams();

  // What the device holds beside tasks and the transport.
  int64_t resting_bytes() const { return resting_bytes_; }

  void Open(const std::string& name);

  // Has that job's task skip the arithmetic that it has left.
  void Stop(const std::string& job);
  // Ends every task, without waiting.
  void CancelAll();

  // Tasks that name its epoch use `ring` until RecallRing, which ends them and waits.
  void LendRing(Ring& ring);
  void RecallRing();

 private:
  struct Stream {
    void Cancel() {
      cancel.request_stop();
      stop_task.request_stop();
    }

    std::stop_source cancel;
    std::string job;  // Of its task, as are the next two.
    std::stop_source stop_task;
    bool in_ring = false;
    bool finished = false;
    std::jthread thread;
  };

  void Serve(const std::string& name, Stream& own);
  bool Run(const internal::Task& task, Stream& own, TaskStream& stream);
  bool RingIsFree() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  Rank& rank_;
  CoordinatorLink& link_;
  const int64_t resting_bytes_;
  absl::Mutex mutex_;  // Also guards each stream.
  Ring* ring_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::list<Stream> streams_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringattn::worker
