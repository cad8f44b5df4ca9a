#include "worker/device_thread.h"

#include <exception>
#include <new>
#include <utility>

namespace ringattn::worker {

DeviceThread::DeviceThread() : thread_([this] { Loop(); }) {}

DeviceThread::~DeviceThread() {
  const absl::MutexLock lock(&mutex_);
  finished_ = true;
}

absl::Status DeviceThread::Run(const std::function<absl::Status()>& work, bool here_if_free) {
  std::packaged_task<absl::Status()> task(std::cref(work));
  std::future<absl::Status> result = task.get_future();
  if (const absl::MutexLock lock(&mutex_); here_if_free && !busy_ && queue_.empty()) {
    Execute(std::move(task));
  } else {
    queue_.push_back(std::move(task));
  }
  try {
    return result.get();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the host is out of memory");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

void DeviceThread::Loop() {
  const absl::MutexLock lock(&mutex_);
  while (true) {
    mutex_.Await(absl::Condition(this, &DeviceThread::HasNews));
    if (queue_.empty()) return;
    std::packaged_task<absl::Status()> work = std::move(queue_.front());
    queue_.pop_front();
    Execute(std::move(work));
  }
}

void DeviceThread::Execute(std::packaged_task<absl::Status()> work) {
  busy_ = true;
  mutex_.Unlock();
  work();
  mutex_.Lock();
  busy_ = false;
}

}  // namespace ringattn::worker
