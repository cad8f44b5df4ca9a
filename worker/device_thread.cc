#include "worker/device_thread.h"

#include <algorithm>
#include <exception>
#include <new>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace ringattn::worker {

DeviceThread::~DeviceThread() {
  const absl::MutexLock lock(&mutex_);
  for (Runner& runner : runners_) runner.finished = true;
}

absl::Status DeviceThread::Run(const std::function<absl::Status()>& work, bool here_if_free) {
  Work task(std::cref(work));
  std::future<absl::Status> result = task.get_future();
  if (const absl::MutexLock lock(&mutex_); here_if_free && !busy_) {
    busy_ = true;
    Execute(task);
  } else {
    line_.push_back({std::move(task)});
    StartNext();
  }
  try {
    return result.get();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the host is out of memory");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

void DeviceThread::StepAside(absl::FunctionRef<void()> wait) {
  {
    const absl::MutexLock lock(&mutex_);
    busy_ = false;
    StartNext();
  }
  const absl::Cleanup resume = [this] {
    bool resumed = false;
    const absl::MutexLock lock(&mutex_);
    line_.push_back({.resumed = &resumed});
    StartNext();
    mutex_.Await(absl::Condition(&resumed));
  };
  wait();
}

void DeviceThread::StartNext() {
  if (busy_ || line_.empty()) return;
  Waiter next = std::move(line_.front());
  line_.pop_front();
  busy_ = true;
  if (next.resumed != nullptr) {
    *next.resumed = true;
    return;
  }
  auto idle = std::ranges::find_if_not(runners_, &Runner::HasNews);
  if (idle == runners_.end()) {
    idle = runners_.emplace(idle);
    idle->thread = std::jthread([this, &runner = *idle] { Loop(runner); });
  }
  idle->work = std::move(next.work);
}

void DeviceThread::Loop(Runner& runner) {
  const absl::MutexLock lock(&mutex_);
  while (true) {
    mutex_.Await(absl::Condition(&runner, &Runner::HasNews));
    if (!runner.work.valid()) return;
    Execute(runner.work);
  }
}

void DeviceThread::Execute(Work& work) {
  mutex_.Unlock();
  work();
  mutex_.Lock();
  work = {};
  busy_ = false;
  StartNext();
}

}  // namespace ringattn::worker
