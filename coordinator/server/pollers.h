// The threads that wait on a gRPC completion queue, and do the work that comes of it. There are as
// many as that work needs, and one that stays idle ends.
//
// To save waking another, the thread that reads a message from its socket also does the work that
// the message starts, as long as enough others go on polling.
#pragma once

#include <grpcpp/completion_queue.h>

#include <functional>
#include <list>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"

namespace ringattn::coordinator {

// For any thread. Once started, it must last as long as the process.
class Pollers {
 public:
  using Completion = std::function<void(bool ok)>;

  explicit Pollers(grpc::ServerCompletionQueue& queue);

  grpc::ServerCompletionQueue& queue() const { return queue_; }
  // So many threads always poll, however much work there is.
  int fewest() const { return fewest_; }

  void Start();

  // Tags for one operation on the queue. Only BlockingTag's completion may wait for anything.
  static void* Tag(Completion completion);
  void* BlockingTag(Completion completion);

  // Starts an operation, waits for it, and says whether it succeeded.
  bool Await(absl::FunctionRef<void(void* tag)> start);

  // Gives `work` a thread: that of the completion which calls this, if it can be spared, once the
  // completion has returned. Throws std::system_error if it needs another thread and gets none.
  void Run(std::function<void()> work);

 private:
  struct IdleThread {
    std::function<void()> work;
    absl::CondVar wake;
  };

  // Polls meanwhile, unless enough threads do. Empty if no work has come for a while.
  std::function<void()> AwaitWork();

  grpc::ServerCompletionQueue& queue_;
  const int fewest_;
  absl::Mutex mutex_;
  int polling_ ABSL_GUARDED_BY(mutex_) = 0;
  std::list<IdleThread*> idle_ ABSL_GUARDED_BY(mutex_);  // The latest first, whose stack is warm.
};

}  // namespace ringattn::coordinator
