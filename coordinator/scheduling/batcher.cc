#include "coordinator/scheduling/batcher.h"

#include "absl/cleanup/cleanup.h"

namespace ringattn::coordinator {
namespace {

// One computes, one is ready to, and one is on its way to the rank or back.
constexpr int kBatchesPerRank = 3;

}  // namespace

absl::Status Batcher::Join(ShortCall& call, const BatchLimits& limits, const Runner& run) {
  Waiter waiter(call);
  const absl::MutexLock lock(&mutex_);
  queue_.Push(waiter, {call.client, call.request.execution().priority()},
              static_cast<double>(call.tokens));
  queued_tokens_ += call.tokens;
  WakeFirst(limits);
  while (waiter.state == State::kQueued) {
    if (absl::Status status = call.cancelled(); !status.ok()) {
      Dequeue(waiter);
      WakeFirst(limits);
      return status;
    }
    if (&queue_.front() == &waiter && MayStart(limits)) {
      Lead(limits, run);
    } else {
      waiter.wake.Wait(&mutex_);
    }
  }
  while (waiter.state != State::kDone) waiter.wake.Wait(&mutex_);
  return absl::OkStatus();
}

void Batcher::WakeCancelled() {
  const absl::MutexLock lock(&mutex_);
  for (const auto& waiter : queue_) {
    if (!waiter.item->call.cancelled().ok()) waiter.item->wake.Signal();
  }
}

int Batcher::queued() const {
  const absl::MutexLock lock(&mutex_);
  return static_cast<int>(queue_.size());
}

// A batch that must wait behind others anyway may as well fill up first: a rank's second needs half
// of the tokens that it can hold, and its third needs all.
bool Batcher::MayStart(const BatchLimits& limits) const {
  const int ahead = running_ / limits.ranks;
  return ahead < kBatchesPerRank && queued_tokens_ >= limits.tokens * ahead / (kBatchesPerRank - 1);
}

void Batcher::Lead(const BatchLimits& limits, const Runner& run) {
  std::vector<Waiter*> waiters;
  std::vector<ShortCall*> calls;
  int64_t tokens = 0;
  for (const auto& entry : queue_) {
    Waiter* const waiter = entry.item;
    if (waiter->call.kind != queue_.front().call.kind) continue;
    tokens += waiter->call.tokens;
    if (!waiters.empty() && tokens > limits.tokens) break;
    waiters.push_back(waiter);
    calls.push_back(&waiter->call);
  }
  for (Waiter* waiter : waiters) {
    queue_.Serve(*waiter);
    Dequeue(*waiter);
    waiter->state = State::kBatched;
  }
  ++running_;
  WakeFirst(limits);

  mutex_.Unlock();
  const absl::Cleanup finish = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    mutex_.Lock();
    --running_;
    WakeFirst(limits);
    for (Waiter* waiter : waiters) {
      waiter->state = State::kDone;
      waiter->wake.Signal();
    }
  };
  run(calls);
}

void Batcher::Dequeue(Waiter& waiter) {
  queue_.Erase(waiter);
  queued_tokens_ -= waiter.call.tokens;
}

void Batcher::WakeFirst(const BatchLimits& limits) {
  if (!queue_.empty() && MayStart(limits)) queue_.front().wake.Signal();
}

}  // namespace ringattn::coordinator
