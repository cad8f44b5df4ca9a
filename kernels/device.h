// One CPU or GPU, with an in-order queue of work and a memory budget.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/block_attention.h"
#include "kernels/capabilities.h"
#include "kernels/quantizer.h"
#include "ringattn/types.h"

namespace ringattn::kernels {

// Memory that a caller lends for one pass at a time, and that may lie elsewhere in the next.
struct LentMemory {
  std::byte* data = nullptr;  // Aligned to 256 bytes.
  int64_t bytes = 0;          // What has been carved from it.
};

// Device memory, aligned to 256 bytes. It may be destroyed while work that uses it is still queued,
// but not after its device.
class Buffer {
 public:
  Buffer() = default;
  Buffer(void* data, int64_t size, std::function<void(void*)> release)
      : data_(data, std::move(release)), size_(size) {}
  Buffer(const LentMemory& lent, int64_t offset, int64_t size)
      : lent_(&lent), offset_(offset), size_(size) {}

  // Lent memory moves, so ask again in each pass.
  template <typename T = std::byte>
  T* data() const {
    return static_cast<T*>(lent() ? lent_->data + offset_ : data_.get());
  }
  int64_t size() const { return data_ || lent() ? size_ : 0; }
  bool lent() const { return lent_ != nullptr; }

 private:
  std::unique_ptr<void, std::function<void(void*)>> data_;
  const LentMemory* lent_ = nullptr;
  int64_t offset_ = 0;
  int64_t size_ = 0;
};

// A point in a device's queue.
class Event {
 public:
  virtual ~Event() = default;

  // Marks the end of the work queued so far. An event may be recorded again.
  virtual absl::Status Record() = 0;
  virtual absl::Status Wait() = 0;
  // Waits for this event. Both are from one device.
  virtual absl::StatusOr<double> MillisecondsSince(const Event& earlier) = 0;
};

// A copy between [rows, heads, size] tensors whose sizes and strides may differ. Each head is cut
// off, or filled up with zeros, to `to_size`. Strides are explicit.
struct HeadCopy {
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int heads = 0;
  ConstRows from;
  int from_size = 0;
  Rows to;
  int to_size = 0;
};

// The same queries' attention over several disjoint sets of keys, and where its merge goes. All
// four tensors are dense. A part whose log-sum-exp is -inf saw no key, and its output is not read.
struct PartialResults {
  int parts = 0;
  int64_t rows = 0;
  int heads = 0;
  const float* part_out = nullptr;  // [parts, rows, heads, part_size]
  const float* part_lse = nullptr;  // [parts, rows, heads]
  int part_size = 0;
  DType dtype = DType::kF32;
  void* out = nullptr;   // [rows, heads, size]
  float* lse = nullptr;  // [rows, heads], or null if it is not wanted.
  int size = 0;          // At most part_size.
};

// On a GPU, methods queue their work and return. On a CPU they finish it first. One thread at a
// time queues work; any thread may allocate, free and read the counters.
class Device {
 public:
  virtual ~Device() = default;

  const DeviceInfo& info() const { return info_; }
  int64_t memory_budget() const { return memory_budget_; }
  int64_t allocated_bytes() const { return allocated_bytes_; }

  // Uninitialised memory, or RESOURCE_EXHAUSTED with the need and the budget.
  absl::StatusOr<Buffer> Allocate(int64_t bytes);

  // The same for memory that a pass writes before it reads, and so may borrow.
  absl::StatusOr<Buffer> AllocateWorkspace(int64_t bytes);

  // From now on workspace is carved from `lent`, which outlives it. Null stops that. Unlike
  // allocating, this is for one thread at a time.
  void CarveWorkspaceFrom(LentMemory* lent) { lent_ = lent; }

  // Counts memory from elsewhere against the budget, until the result, which has no data, is gone.
  absl::StatusOr<Buffer> Charge(int64_t bytes);

  // Whenever the budget falls short, the thread that allocates calls `evict`, which frees some
  // cached memory, or else returns false. Set it before a second thread allocates.
  void set_evictor(std::function<bool()> evict) { evict_ = std::move(evict); }

  template <typename T>
  absl::StatusOr<Buffer> AllocateFrom(std::span<const T> host) {
    absl::StatusOr<Buffer> buffer = Allocate(host.size_bytes());
    if (!buffer.ok()) return buffer;
    if (absl::Status status = Upload(buffer->data(), host.data(), host.size_bytes());
        !status.ok()) {
      return status;
    }
    return buffer;
  }

  // `host` may be reused as soon as this returns.
  virtual absl::Status Upload(void* to, const void* host, int64_t bytes) = 0;
  // Waits for the queue, and so for the bytes.
  virtual absl::Status Download(void* host, const void* from, int64_t bytes) = 0;
  virtual absl::Status Copy(void* to, const void* from, int64_t bytes) = 0;
  virtual absl::Status CopyHeads(const HeadCopy& copy) = 0;
  // Copies that may run in any order. A GPU makes many in one launch.
  virtual absl::Status CopyManyHeads(std::span<const HeadCopy> copies);
  virtual absl::Status Merge(const PartialResults& merge) = 0;
  virtual absl::Status Fill(void* to, uint8_t byte, int64_t bytes) = 0;
  // Element i becomes NormalAt(seed, i) of kernels/random.h, rounded to `dtype`.
  virtual absl::Status FillNormal(void* to, DType dtype, int64_t count, uint64_t seed) = 0;
  // Whether the first `count` values are all finite. It waits for the queue.
  virtual absl::StatusOr<bool> AllFinite(const Buffer& values, DType dtype, int64_t count) = 0;

  virtual absl::StatusOr<std::unique_ptr<Event>> CreateEvent() = 0;
  virtual absl::Status Synchronize() = 0;

  // A GPU has a side queue, whose kernels fill the processors that the last blocks of the main
  // queue's leave idle. It starts after the work queued before Fork, and Join returns to the main
  // queue and makes it wait. In between, UseSideQueue says where work goes.
  virtual absl::Status Fork() { return absl::OkStatus(); }
  virtual void UseSideQueue(bool /*side*/) {}
  virtual absl::Status Join() { return absl::OkStatus(); }

  // Calls `work`. A GPU may hold back the kernels that it queues, and launch them as one graph.
  // That takes the host less time, but the first of them starts only when `work` has returned.
  virtual absl::Status LaunchTogether(absl::FunctionRef<absl::Status()> work) { return work(); }

  // Binds a kernel that ChooseKernel gave for this device, and allocates all that it will need.
  virtual absl::StatusOr<std::unique_ptr<BlockKernel>> PrepareAttention(
      KernelKind kind, const AttentionProblem& problem, const BlockSchedule& schedule) = 0;
  // The same for the inputs of a quantized problem. It fails unless the kernel takes 8 bits.
  virtual absl::StatusOr<std::unique_ptr<Quantizer>> PrepareQuantizer(
      KernelKind kind, const AttentionProblem& problem, const QuantizerJob& job);

 protected:
  Device(DeviceInfo info, int64_t memory_budget)
      : info_(std::move(info)), memory_budget_(memory_budget) {}

 private:
  virtual absl::StatusOr<void*> AllocateRaw(int64_t bytes) = 0;
  virtual void FreeRaw(void* data) = 0;

  const DeviceInfo info_;
  const int64_t memory_budget_;
  std::atomic<int64_t> allocated_bytes_ = 0;
  LentMemory* lent_ = nullptr;
  std::function<bool()> evict_;
};

struct DeviceOptions {
  DeviceKind kind = DeviceKind::kCpu;
  int ordinal = 0;            // Which GPU.
  int sharers = 1;            // Ranks that share the GPU, or the host's cores and memory.
  int threads = 0;            // For a CPU. 0: an equal share of the cores.
  int64_t memory_budget = 0;  // 0: an equal share of most of the memory.
};

// Refuses a GPU that this build cannot serve, by name and with the remedy.
absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const DeviceOptions& options);

// 0 without a driver, and in a build without CUDA.
int CountGpus();

}  // namespace ringattn::kernels
