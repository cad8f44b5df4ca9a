#include "kernels/cpu/device.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "kernels/arithmetic.h"
#include "kernels/convert.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/block_pool.h"
#include "kernels/cpu/merge.h"
#include "kernels/cpu/parallel.h"
#include "kernels/non_finite.h"
#include "kernels/random.h"

namespace ringattn::kernels::cpu {
namespace {

constexpr size_t kMostSpareBytes = size_t{256} << 20;  // A few batches of a base-size encoder.

class CpuEvent final : public Event {
 public:
  absl::Status Record() override {
    time_ = std::chrono::steady_clock::now();
    return absl::OkStatus();
  }
  absl::Status Wait() override { return absl::OkStatus(); }
  absl::StatusOr<double> MillisecondsSince(const Event& earlier) override {
    const auto elapsed = time_ - static_cast<const CpuEvent&>(earlier).time_;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

 private:
  std::chrono::steady_clock::time_point time_;
};

class CpuDevice final : public Device {
 public:
  CpuDevice(DeviceInfo info, int64_t budget) : Device(std::move(info), budget) {}

  absl::Status Upload(void* to, const void* host, int64_t bytes) override {
    return Copy(to, host, bytes);
  }
  absl::Status Download(void* host, const void* from, int64_t bytes) override {
    return Copy(host, from, bytes);
  }
  absl::Status Copy(void* to, const void* from, int64_t bytes) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
    return absl::OkStatus();
  }

  absl::Status CopyHeads(const HeadCopy& copy) override {
    const int64_t element = SizeOf(copy.dtype);
    const int64_t kept = std::min(copy.from_size, copy.to_size) * element;
    for (int64_t row = 0; row < copy.rows; ++row) {
      const auto* from =
          static_cast<const char*>(copy.from.data) + row * copy.from.stride * element;
      auto* to = static_cast<char*>(copy.to.data) + row * copy.to.stride * element;
      for (int head = 0; head < copy.heads; ++head) {
        std::memcpy(to, from, kept);
        std::memset(to + kept, 0, copy.to_size * element - kept);
        from += copy.from_size * element;
        to += copy.to_size * element;
      }
    }
    return absl::OkStatus();
  }

  absl::Status Merge(const PartialResults& merge) override {
    cpu::Merge(merge);
    return absl::OkStatus();
  }

  absl::Status Fill(void* to, uint8_t byte, int64_t bytes) override {
    if (bytes > 0) std::memset(to, byte, bytes);
    return absl::OkStatus();
  }

  absl::Status FillNormal(void* to, DType dtype, int64_t count, uint64_t seed) override {
    constexpr int64_t kChunk = 4096;
    ParallelFor(info().processors, CeilDiv(count, kChunk), [&](int64_t chunk, int) {
      const int64_t first = chunk * kChunk;
      const int64_t length = std::min(kChunk, count - first);
      float values[kChunk];
      for (int64_t i = 0; i < length; ++i) values[i] = NormalAt(seed, first + i);
      FromFloat(dtype, values, static_cast<char*>(to) + first * SizeOf(dtype), length);
    });
    return absl::OkStatus();
  }

  absl::StatusOr<bool> AllFinite(const Buffer& values, DType dtype, int64_t count) override {
    const std::byte* const data = values.data();
    const int64_t bytes = count * SizeOf(dtype);
    const auto non_finite = [data, exponents = ExponentBits(dtype)](int64_t at, int64_t size) {
      uint64_t word = 0;
      std::memcpy(&word, data + at, size);
      return NonFiniteIn(word, exponents);
    };
    const int64_t rest = bytes % 8;
    uint64_t found = rest > 0 ? non_finite(bytes - rest, rest) : 0;
    for (int64_t at = 0; at < bytes - rest; at += 8) found |= non_finite(at, 8);
    return found == 0;
  }

  absl::StatusOr<std::unique_ptr<Event>> CreateEvent() override {
    return std::make_unique<CpuEvent>();
  }
  absl::Status Synchronize() override { return absl::OkStatus(); }

  absl::StatusOr<std::unique_ptr<BlockKernel>> PrepareAttention(
      KernelKind /*kind*/, const AttentionProblem& problem,
      const BlockSchedule& schedule) override {
    return cpu::PrepareAttention(*this, problem, schedule);
  }

 private:
  absl::StatusOr<void*> AllocateRaw(int64_t bytes) override {
    if (void* data = pool_.Allocate(bytes)) return data;
    return absl::ResourceExhaustedError(absl::StrCat("the host cannot give ", bytes, " bytes"));
  }
  void FreeRaw(void* data) override { pool_.Free(data); }

  BlockPool pool_{kMostSpareBytes};
};

// A launcher may have bound this rank to its share of the cores already.
int ShareOfCores(int sharers) {
  const int share = static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)) / sharers;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return std::max(share, 1);
  return std::clamp(share, 1, CPU_COUNT(&allowed));
}

}  // namespace

std::unique_ptr<Device> Open(const DeviceOptions& options) {
  DeviceInfo info{
      .name = "the CPU",
      .processors = options.threads > 0 ? options.threads : ShareOfCores(options.sharers),
      .total_memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE)};
  const int64_t share = info.total_memory / 4 * 3 / options.sharers;
  return std::make_unique<CpuDevice>(std::move(info),
                                     options.memory_budget > 0 ? options.memory_budget : share);
}

}  // namespace ringattn::kernels::cpu
