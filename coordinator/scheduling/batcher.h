// Packs short calls that wait at the same time into batches.
//
// No call waits for company: while some rank has no batch, a call starts at once. Batches grow only
// from what queues up behind busy ranks. Clients get fair shares of each batch's tokens. The
// first call's thread runs its batch, so the batcher has no thread of its own.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "coordinator/scheduling/fair_queue.h"
#include "coordinator/scheduling/lease.h"
#include "ringattn/v1/ringattn.pb.h"

namespace ringattn::coordinator {

struct ShortCall {
  const v1::EncodeRequest& request;
  const CancelCheck& cancelled;
  std::string kind;  // Only calls of one kind share a batch.
  int64_t tokens = 0;
  std::string job;
  size_t client = 0;

  // Set by whichever thread runs the batch.
  std::vector<v1::EncodeResponse> vectors;
  absl::StatusOr<v1::Report> report = absl::ResourceExhaustedError("the call's batch was dropped");
};

struct BatchLimits {
  int ranks = 1;
  int64_t tokens = 0;  // Of one batch.
};

class Batcher {
 public:
  using Runner = std::function<void(std::span<ShortCall* const> calls)>;

  // Returns once a batch with `call` in it has run, on this thread's `run` or on another's. It
  // fails only if the call is cancelled before it has a batch.
  absl::Status Join(ShortCall& call, const BatchLimits& limits, const Runner& run);

  // Ends the waits of callers that have gone. They do not ask by themselves.
  void WakeCancelled();

  // The calls that have no batch yet.
  int queued() const;

 private:
  enum class State { kQueued, kBatched, kDone };
  struct Waiter {
    explicit Waiter(ShortCall& waiting) : call(waiting) {}
    ShortCall& call;
    State state = State::kQueued;
    absl::CondVar wake;
  };

  bool MayStart(const BatchLimits& limits) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Lead(const BatchLimits& limits, const Runner& run) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Dequeue(Waiter& waiter) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WakeFirst(const BatchLimits& limits) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  FairQueue<Waiter> queue_ ABSL_GUARDED_BY(mutex_);
  int64_t queued_tokens_ ABSL_GUARDED_BY(mutex_) = 0;
  int running_ ABSL_GUARDED_BY(mutex_) = 0;  // Batches.
};

}  // namespace ringattn::coordinator
