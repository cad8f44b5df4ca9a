#include "coordinator/server/thread_pool.h"

#include <thread>
#include <utility>

#include "absl/time/clock.h"

namespace ringattn::coordinator {

void ThreadPool::Run(std::function<void()> work) {
  {
    const absl::MutexLock lock(&state_->mutex);
    if (!state_->idle.empty()) {
      state_->idle.front()->work = std::move(work);
      state_->idle.front()->wake.Signal();
      state_->idle.pop_front();
      return;
    }
  }
  std::thread([state = state_, work = std::move(work)]() mutable {
    for (; work; work = AwaitWork(*state)) std::exchange(work, nullptr)();
  }).detach();
}

// Empty if none has come for a while.
std::function<void()> ThreadPool::AwaitWork(State& state) {
  const absl::Time deadline = absl::Now() + absl::Seconds(5);
  IdleThread self;
  const absl::MutexLock lock(&state.mutex);
  const auto place = state.idle.insert(state.idle.begin(), &self);
  while (!self.work && !self.wake.WaitWithDeadline(&state.mutex, deadline)) {
  }
  if (!self.work) state.idle.erase(place);
  return std::move(self.work);
}

}  // namespace ringattn::coordinator
