#include "ringattn/binding/watchdog.h"

#include "kernels/cuda/runtime.h"

namespace ringattn::binding {

absl::StatusOr<std::unique_ptr<Watchdog>> Watchdog::Create() {
  auto watchdog = std::make_unique<Watchdog>();
  void* signals = nullptr;
  RETURN_IF_CUDA_ERROR(
      cudaHostAlloc(&signals, sizeof(kernels::cuda::PassSignals), cudaHostAllocMapped));
  watchdog->signals_ = new (signals) kernels::cuda::PassSignals{};
  return watchdog;
}

Watchdog::~Watchdog() {
  Stop();
  cudaFreeHost(signals_);
}

void Watchdog::Watch(internal::Transport& transport, std::chrono::milliseconds timeout) {
  thread_ = std::thread([this, &transport, timeout] {
    using Clock = std::chrono::steady_clock;
    uint32_t seen = 0;
    Clock::time_point progress = Clock::now();
    while (!stopping_.WaitForNotificationWithTimeout(absl::Milliseconds(50))) {
      const uint32_t completed = std::atomic_ref(signals_->completed);
      if (completed == queued_ || completed != seen) progress = Clock::now();
      seen = completed;
      if (Clock::now() - progress > timeout) return transport.Abort();
    }
  });
}

void Watchdog::Stop() {
  if (!thread_.joinable()) return;
  stopping_.Notify();
  thread_.join();
}

absl::Status Watchdog::EndPass(cudaStream_t stream) {
  RETURN_IF_CUDA_ERROR(kernels::cuda::LaunchPassEnd(signals_, stream));
  return absl::OkStatus();
}

}  // namespace ringattn::binding
