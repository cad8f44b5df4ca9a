#include "coordinator/scheduling/batcher.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"

namespace ringattn::coordinator {
namespace {

// One computes, one is ready to, and one is on its way to the rank or back.
constexpr int kBatchesPerRank = 3;

}  // namespace

absl::Status Batcher::Join(ShortCall& call, const BatchLimits& limits, const Runner& run) {
  Seat seat(call);
  const absl::MutexLock lock(&mutex_);
  queue_.push_back(&seat);
  queued_tokens_ += call.tokens;
  WakeOldest(limits);
  while (seat.state == State::kQueued) {
    if (absl::Status status = call.patience(); !status.ok()) {
      Dequeue(seat);
      WakeOldest(limits);
      return status;
    }
    if (queue_.front() == &seat && MayStart(limits)) {
      Lead(limits, run);
    } else {
      seat.wake.Wait(&mutex_);
    }
  }
  while (seat.state != State::kDone) seat.wake.Wait(&mutex_);
  return absl::OkStatus();
}

void Batcher::WakeImpatient() {
  const absl::MutexLock lock(&mutex_);
  for (Seat* seat : queue_) {
    if (!seat->call.patience().ok()) seat->wake.Signal();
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
  std::vector<Seat*> seats;
  std::vector<ShortCall*> calls;
  int64_t tokens = 0;
  for (Seat* seat : queue_) {
    if (seat->call.kind != queue_.front()->call.kind) continue;
    tokens += seat->call.tokens;
    if (!seats.empty() && tokens > limits.tokens) break;
    seats.push_back(seat);
    calls.push_back(&seat->call);
  }
  for (Seat* seat : seats) {
    Dequeue(*seat);
    seat->state = State::kBatched;
  }
  ++running_;
  WakeOldest(limits);

  mutex_.Unlock();
  const absl::Cleanup finish = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    mutex_.Lock();
    --running_;
    WakeOldest(limits);
    for (Seat* seat : seats) {
      seat->state = State::kDone;
      seat->wake.Signal();
    }
  };
  run(calls);
}

void Batcher::Dequeue(Seat& seat) {
  queue_.erase(std::ranges::find(queue_, &seat));
  queued_tokens_ -= seat.call.tokens;
}

void Batcher::WakeOldest(const BatchLimits& limits) {
  if (!queue_.empty() && MayStart(limits)) queue_.front()->wake.Signal();
}

}  // namespace ringattn::coordinator
