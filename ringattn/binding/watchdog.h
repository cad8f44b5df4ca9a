// Looks after the passes that a GPU rank has queued, since its caller does not wait for them.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "kernels/cuda/pass_end.h"
#include "ringattn/transports/transport.h"

namespace ringattn::binding {

// A stalled peer raises no error in NCCL. So if no pass ends for `timeout` while some are queued,
// this aborts the transport. Passes that a failure cuts short end in a device-side assertion.
class Watchdog {
 public:
  static absl::StatusOr<std::unique_ptr<Watchdog>> Create();
  ~Watchdog();

  // The transport calls Fail before it cuts transfers short, and outlives the call to Stop.
  void Watch(internal::Transport& transport, std::chrono::milliseconds timeout);
  void Stop();

  // Around the queueing of each pass, which may itself wait for earlier exchanges.
  void BeginPass() { ++queued_; }
  absl::Status EndPass(cudaStream_t stream);

  // From any thread.
  void Fail() { std::atomic_ref(signals_->failed) = 1; }
  bool failed() const { return std::atomic_ref(signals_->failed) != 0; }

 private:
  kernels::cuda::PassSignals* signals_ = nullptr;
  std::atomic<uint32_t> queued_ = 0;
  absl::Notification stopping_;
  std::thread thread_;
};

}  // namespace ringattn::binding
