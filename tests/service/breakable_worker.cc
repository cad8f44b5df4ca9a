// ringattn-worker, with a device that SIGUSR1 breaks for good. A GPU gets a real sticky error, from
// a kernel that writes to an unmapped address. A CPU is made to fail as a GPU then does.
#include <atomic>
#include <csignal>
#include <thread>

#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "daemon/log.h"
#include "daemon/process.h"
#include "worker/session.h"

namespace ringattn::worker {
namespace {

std::atomic<bool> broken = false;

class BreakableCpu final : public kernels::Device {
 public:
  explicit BreakableCpu(std::unique_ptr<Device> real)
      : Device(real->info(), real->memory_budget()), real_(std::move(real)) {}

  absl::Status Upload(void* to, const void* host, int64_t bytes) override {
    return Copy(to, host, bytes);
  }
  absl::Status Download(void* host, const void* from, int64_t bytes) override {
    return Copy(host, from, bytes);
  }
  absl::Status Copy(void* to, const void* from, int64_t bytes) override {
    RETURN_IF_ERROR(Synchronize());
    return real_->Copy(to, from, bytes);
  }
  absl::Status Synchronize() override {
    return broken ? absl::InternalError("an illegal memory access was made up") : absl::OkStatus();
  }

  absl::Status CopyHeads(const kernels::HeadCopy& copy) override { return real_->CopyHeads(copy); }
  absl::Status Merge(const kernels::PartialResults& merge) override { return real_->Merge(merge); }
  absl::Status Fill(void* to, uint8_t byte, int64_t bytes) override {
    return real_->Fill(to, byte, bytes);
  }
  absl::Status FillNormal(void* to, DType dtype, int64_t count, uint64_t seed) override {
    return real_->FillNormal(to, dtype, count, seed);
  }
  absl::StatusOr<bool> AllFinite(const kernels::Buffer& values, DType dtype,
                                 int64_t count) override {
    return real_->AllFinite(values, dtype, count);
  }
  absl::StatusOr<std::unique_ptr<kernels::Event>> CreateEvent() override {
    return real_->CreateEvent();
  }
  absl::StatusOr<std::unique_ptr<kernels::BlockKernel>> PrepareAttention(
      KernelKind kind, const kernels::AttentionProblem& problem,
      const kernels::BlockSchedule& schedule) override {
    return real_->PrepareAttention(kind, problem, schedule);
  }

 private:
  absl::StatusOr<void*> AllocateRaw(int64_t bytes) override {
    return ::operator new(bytes, kAlignment);
  }
  void FreeRaw(void* data) override { ::operator delete(data, kAlignment); }

  static constexpr std::align_val_t kAlignment{256};
  const std::unique_ptr<Device> real_;
};

void BreakOnSignal(Rank& rank) {
  while (!broken) absl::SleepFor(absl::Milliseconds(10));
  const absl::Status status = rank.thread.Run([&]() -> absl::Status {
    if (rank.options.device.kind == DeviceKind::kCuda) {
      RETURN_IF_ERROR(rank.device->FillNormal(nullptr, DType::kF32, /*count=*/1, /*seed=*/0));
    }
    return rank.device->Synchronize();
  });
  daemon::Log("broke the device: ", status.ToString());
}

absl::Status Main(int argc, char** argv) {
  daemon::HandleSignals();
  std::signal(SIGUSR1, [](int) { broken = true; });
  ASSIGN_OR_RETURN(const Options options, ParseOptions(argc, argv));
  ASSIGN_OR_RETURN(const auto rank, Rank::Open(options));
  if (options.device.kind == DeviceKind::kCpu) {
    rank->device = std::make_unique<BreakableCpu>(std::move(rank->device));
  }
  const std::jthread breaker([&] { BreakOnSignal(*rank); });
  Serve(*rank);
}

}  // namespace
}  // namespace ringattn::worker

int main(int argc, char** argv) { ringattn::daemon::Exit(ringattn::worker::Main(argc, argv)); }
