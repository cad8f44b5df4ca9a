// Threads for work that blocks. The pool grows as needed, and a thread that stays idle ends.
#pragma once

#include <functional>
#include <list>
#include <memory>

#include "absl/synchronization/mutex.h"

namespace ringattn::coordinator {

class ThreadPool {
 public:
  // Throws std::system_error if it needs another thread and gets none.
  void Run(std::function<void()> work);

 private:
  struct IdleThread {
    std::function<void()> work;
    absl::CondVar wake;
  };

  // Shared with the threads, which may outlive the pool.
  struct State {
    absl::Mutex mutex;
    std::list<IdleThread*> idle ABSL_GUARDED_BY(mutex);  // The latest first, whose stack is warm.
  };

  static std::function<void()> AwaitWork(State& state);

  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace ringattn::coordinator
