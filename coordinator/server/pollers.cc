#include "coordinator/server/pollers.h"

#include <algorithm>
#include <memory>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"

namespace ringattn::coordinator {
namespace {

// One for a call, and one for its rank's reply.
constexpr int kSparePollers = 2;
constexpr absl::Duration kLongestIdle = absl::Seconds(5);

// While this thread polls: where a completion may leave it work.
thread_local std::function<void()>* next_work = nullptr;

void Complete(void* tag, bool ok) {
  const std::unique_ptr<Pollers::Completion> completion(static_cast<Pollers::Completion*>(tag));
  (*completion)(ok);
}

}  // namespace

Pollers::Pollers(grpc::ServerCompletionQueue& queue)
    : queue_(queue),
      fewest_(std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / 4, 1, 4)) {}

void Pollers::Start() {
  for (int i = 0; i < fewest_ + kSparePollers; ++i) Run([] {});
}

void* Pollers::Tag(Completion completion) { return new Completion(std::move(completion)); }

void* Pollers::BlockingTag(Completion completion) {
  return Tag([this, completion = std::move(completion)](bool ok) {
    try {
      Run(std::bind_front(completion, ok));
    } catch (const std::system_error&) {
      completion(ok);  // It is better to hold up the polling than to drop a message.
    }
  });
}

bool Pollers::Await(absl::FunctionRef<void(void*)> start) {
  bool succeeded = false;
  absl::Notification done;
  void* const own = Tag([&](bool ok) {
    succeeded = ok;
    done.Notify();
  });
  // Most operations end as they start. This takes such a one without waking a poller.
  void* tag = nullptr;
  if (bool ok = false;
      queue_.DoThenAsyncNext([&] { start(own); }, &tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC)) ==
      grpc::CompletionQueue::GOT_EVENT) {
    Complete(tag, ok);
  }
  done.WaitForNotification();
  return succeeded;
}

void Pollers::Run(std::function<void()> work) {
  absl::ReleasableMutexLock lock(&mutex_);
  if (next_work != nullptr && polling_ > fewest_) {
    --polling_;
    *std::exchange(next_work, nullptr) = std::move(work);
  } else if (!idle_.empty()) {
    idle_.front()->work = std::move(work);
    idle_.front()->wake.Signal();
    idle_.pop_front();
  } else {
    lock.Release();
    std::thread([this, work = std::move(work)]() mutable {
      for (; work; work = AwaitWork()) std::exchange(work, nullptr)();
    }).detach();
  }
}

std::function<void()> Pollers::AwaitWork() {
  IdleThread self;
  absl::ReleasableMutexLock lock(&mutex_);
  if (polling_ < fewest_ + kSparePollers) {
    ++polling_;
    lock.Release();
    next_work = &self.work;
    void* tag = nullptr;
    for (bool ok = false; !self.work && queue_.Next(&tag, &ok);) Complete(tag, ok);
    next_work = nullptr;
  } else {
    const absl::Time deadline = absl::Now() + kLongestIdle;
    const auto place = idle_.insert(idle_.begin(), &self);
    while (!self.work && !self.wake.WaitWithDeadline(&mutex_, deadline)) {
    }
    if (!self.work) idle_.erase(place);
  }
  return std::move(self.work);
}

}  // namespace ringattn::coordinator
