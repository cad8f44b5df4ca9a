#include "kernels/device.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "kernels/arithmetic.h"
#include "kernels/cpu/device.h"

#ifdef RINGATTN_CUDA
#include "kernels/cuda/device.h"
#endif

namespace ringattn::kernels {

absl::StatusOr<Buffer> Device::Charge(int64_t bytes) {
  int64_t used = allocated_bytes_;
  do {
    for (bool freed = evict_ != nullptr; freed && bytes > memory_budget_ - used;) {
      freed = evict_();
      used = allocated_bytes_;
    }
    if (bytes < 0 || bytes > memory_budget_ - used) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("%d more bytes are needed on %s, where %d of a budget of %d are in use",
                          bytes, info_.name, used, memory_budget_));
    }
  } while (!allocated_bytes_.compare_exchange_weak(used, used + bytes));
  return Buffer(this, 0, [this, bytes](void*) { allocated_bytes_ -= bytes; });
}

absl::StatusOr<Buffer> Device::Allocate(int64_t bytes) {
  if (bytes == 0) return Buffer();
  absl::StatusOr<Buffer> charge = Charge(bytes);
  if (!charge.ok()) return charge;
  absl::StatusOr<void*> data = AllocateRaw(bytes);
  // Other processes may have taken memory that the budget counts on.
  while (absl::IsResourceExhausted(data.status()) && evict_ && evict_()) data = AllocateRaw(bytes);
  if (!data.ok()) return data.status();
  return Buffer(*data, bytes,
                [this, held = std::make_shared<Buffer>(*std::move(charge))](void* memory) {
                  FreeRaw(memory);
                  *held = Buffer();
                });
}

absl::StatusOr<Buffer> Device::AllocateWorkspace(int64_t bytes) {
  if (lent_ == nullptr || bytes <= 0) return Allocate(bytes);
  return Buffer(*lent_, std::exchange(lent_->bytes, lent_->bytes + RoundUp(bytes, 256)), bytes);
}

absl::Status Device::CopyManyHeads(std::span<const HeadCopy> copies) {
  for (const HeadCopy& copy : copies) RETURN_IF_ERROR(CopyHeads(copy));
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Quantizer>> Device::PrepareQuantizer(
    KernelKind kind, const AttentionProblem& /*problem*/, const QuantizerJob& /*job*/) {
  return absl::InvalidArgumentError(
      absl::StrFormat("the %s kernel has no 8-bit attention", std::string(Name(kind))));
}

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const DeviceOptions& options) {
  if (options.sharers < 1 || options.threads < 0 || options.memory_budget < 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "a device needs at least 1 sharer (not %d), and threads (%d) and a memory budget (%d) "
        "that are not negative",
        options.sharers, options.threads, options.memory_budget));
  }
  if (options.kind == DeviceKind::kCpu) return cpu::Open(options);
#ifdef RINGATTN_CUDA
  return cuda::Open(options);
#else
  return absl::FailedPreconditionError(
      "this build has no CUDA support. Build again with nvcc on the PATH, or use --device cpu");
#endif
}

int CountGpus() {
#ifdef RINGATTN_CUDA
  return cuda::CountGpus();
#else
  return 0;
#endif
}

}  // namespace ringattn::kernels
