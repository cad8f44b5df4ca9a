#include "kernels/cuda/device.h"

#include <algorithm>
#include <limits>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda/elementwise.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cudnn/attention.h"
#include "kernels/cudnn/backend.h"
#include "kernels/embedded_ptx.h"
#include "kernels/hopper/attention.h"
#include "kernels/portable/attention.h"
#include "kernels/sage/quantizer.h"
#include "kernels/unfused/attention.h"

namespace ringattn::kernels::cuda {
namespace {

constexpr int kBuiltFor[] = {RINGATTN_CUDA_CAPABILITIES};

struct DestroyPool {
  void operator()(cudaMemPool_t pool) const { cudaMemPoolDestroy(pool); }
};
using UniquePool = std::unique_ptr<CUmemPoolHandle_st, DestroyPool>;

struct FreePinned {
  void operator()(std::byte* memory) const { cudaFreeHost(memory); }
};
constexpr int64_t kPinnedBytes = 256 << 10;

class CudaEvent final : public Event {
 public:
  CudaEvent(Device& device, UniqueEvent event)
      : device_(device), ordinal_(device.info().ordinal), event_(std::move(event)) {}
  // On a thread that has not chosen its GPU, destroying the event would make a context on GPU 0.
  ~CudaEvent() override { cudaSetDevice(ordinal_); }

  absl::Status Record() override {
    return ToStatus(cudaEventRecord(event_.get(), Activate(device_)), "recording an event");
  }
  absl::Status Wait() override {
    return ToStatus(cudaEventSynchronize(event_.get()), "waiting for the GPU");
  }
  absl::StatusOr<double> MillisecondsSince(const Event& earlier) override {
    RETURN_IF_ERROR(Wait());
    float elapsed = 0;
    RETURN_IF_CUDA_ERROR(cudaEventElapsedTime(
        &elapsed, static_cast<const CudaEvent&>(earlier).event_.get(), event_.get()));
    return elapsed;
  }

 private:
  Device& device_;
  const int ordinal_;
  UniqueEvent event_;
};

// Memory comes from a stream-ordered pool, so neither allocating nor freeing stalls the queue.
class CudaDevice final : public Device {
 public:
  struct Resources {
    UniqueStream own;
    UniqueStream side;
    UniqueEvent meeting;  // Of the main and side queues.
    UniquePool pool;
    std::unique_ptr<std::byte, FreePinned> pinned;  // For small results.
  };

  CudaDevice(DeviceInfo info, int64_t budget, Resources resources)
      : Device(std::move(info), budget), held_(std::move(resources)) {}

  cudaStream_t Queue() {
    MakeCurrent(*this);
    QueueHeldLaunches();
    return queue_;
  }

  cudaError_t Launch(const KernelLaunch& launch, std::span<const std::byte> argument) {
    if (!Holds()) return LaunchNow(launch, argument.data(), Queue());
    launches_.Add(launch, argument);
    return cudaSuccess;
  }

  int64_t graph_launches() const { return launches_.graph_launches(); }

  absl::Status LaunchTogether(absl::FunctionRef<absl::Status()> work) override {
    Queue();
    absl::Status launched;
    launched_ = &launched;
    holder_ = std::this_thread::get_id();
    const absl::Cleanup if_work_throws = [this] { QueueHeldLaunches(); };
    absl::Status status = work();
    if (Holds()) StopHolding().Update(launches_.QueueAsGraph(queue_));
    status.Update(launched);
    return status;
  }

  void SetMainQueue(std::optional<cudaStream_t> stream) {
    queue_ = main_ = stream.value_or(held_.own.get());
  }

  absl::Status ReleaseSpareMemory() {
    RETURN_IF_ERROR(Synchronize());
    return ToStatus(cudaMemPoolTrimTo(held_.pool.get(), 0), "releasing GPU memory");
  }

  absl::Status Fork() override { return Order(main_, held_.side.get()); }
  void UseSideQueue(bool side) override {
    QueueHeldLaunches();
    queue_ = side ? held_.side.get() : main_;
  }
  absl::Status Join() override {
    UseSideQueue(false);
    return Order(held_.side.get(), main_);
  }

  absl::Status Upload(void* to, const void* host, int64_t bytes) override {
    // The runtime has read pageable memory by the time that it returns.
    return Transfer(to, host, bytes, cudaMemcpyHostToDevice);
  }
  absl::Status Download(void* host, const void* from, int64_t bytes) override {
    // A copy to pinned memory is only queued, so the GPU goes on to it with no turn on the host.
    if (bytes <= kPinnedBytes) {
      RETURN_IF_ERROR(Transfer(held_.pinned.get(), from, bytes, cudaMemcpyDeviceToHost));
      RETURN_IF_ERROR(Synchronize());
      std::copy_n(held_.pinned.get(), bytes, static_cast<std::byte*>(host));
      return absl::OkStatus();
    }
    // Waiting first keeps the copy from holding a driver lock that an abort would need.
    RETURN_IF_ERROR(Synchronize());
    RETURN_IF_ERROR(Transfer(host, from, bytes, cudaMemcpyDeviceToHost));
    return Synchronize();
  }
  absl::Status Copy(void* to, const void* from, int64_t bytes) override {
    return Transfer(to, from, bytes, cudaMemcpyDeviceToDevice);
  }
  absl::Status CopyHeads(const HeadCopy& copy) override {
    return ToStatus(LaunchCopyHeads(copy, Queue()), "copying heads");
  }
  absl::Status CopyManyHeads(std::span<const HeadCopy> copies) override {
    return ToStatus(LaunchCopyManyHeads(copies, Queue()), "copying heads");
  }
  absl::Status Merge(const PartialResults& merge) override {
    return ToStatus(LaunchMerge(merge, Queue()), "merging partial results");
  }
  absl::Status Fill(void* to, uint8_t byte, int64_t bytes) override {
    if (bytes == 0) return absl::OkStatus();
    return ToStatus(cudaMemsetAsync(to, byte, bytes, Queue()), "filling GPU memory");
  }
  absl::Status FillNormal(void* to, DType dtype, int64_t count, uint64_t seed) override {
    return ToStatus(LaunchFillNormal(to, dtype, count, seed, Queue()), "filling GPU memory");
  }
  absl::StatusOr<bool> AllFinite(const Buffer& values, DType dtype, int64_t count) override {
    auto* const found = reinterpret_cast<bool*>(held_.pinned.get());
    *found = false;
    RETURN_IF_ERROR(ToStatus(LaunchFindNonFinite(values.data(), dtype, count, found, Queue()),
                             "looking for NaN"));
    RETURN_IF_ERROR(Synchronize());
    return !*found;
  }

  absl::StatusOr<std::unique_ptr<Event>> CreateEvent() override {
    Queue();
    ASSIGN_OR_RETURN(UniqueEvent event, cuda::CreateEvent(Timing::kOn));
    return std::make_unique<CudaEvent>(*this, std::move(event));
  }
  absl::Status Synchronize() override {
    return ToStatus(cudaStreamSynchronize(Queue()), "waiting for the GPU");
  }

  absl::StatusOr<std::unique_ptr<BlockKernel>> PrepareAttention(
      KernelKind kind, const AttentionProblem& problem, const BlockSchedule& schedule) override {
    Queue();
    switch (kind) {
      case KernelKind::kPortable:
        return portable::PrepareAttention(*this, problem, schedule);
      case KernelKind::kUnfused:
        return unfused::PrepareAttention(*this, problem, schedule);
      case KernelKind::kHopper:
        return hopper::PrepareAttention(*this, problem, schedule);
      case KernelKind::kCudnn:
        return cudnn::PrepareAttention(*this, problem, schedule);
      default:
        return absl::InvalidArgumentError(
            absl::StrCat("the ", std::string(Name(kind)), " kernel does not run on a GPU"));
    }
  }

  absl::StatusOr<std::unique_ptr<Quantizer>> PrepareQuantizer(KernelKind kind,
                                                              const AttentionProblem& problem,
                                                              const QuantizerJob& job) override {
    if (!CapabilitiesOf(kind).takes_8_bits) return Device::PrepareQuantizer(kind, problem, job);
    return sage::PrepareQuantizer(*this, problem, job);
  }

 private:
  bool Holds() const { return holder_ == std::this_thread::get_id(); }

  // Gives the status in which LaunchTogether expects the outcome of the held launches.
  absl::Status& StopHolding() {
    holder_ = std::thread::id();
    return *launched_;
  }

  void QueueHeldLaunches() {
    if (Holds()) StopHolding().Update(launches_.QueueEach(queue_));
  }

  absl::Status Order(cudaStream_t first, cudaStream_t then) {
    Queue();
    RETURN_IF_CUDA_ERROR(cudaEventRecord(held_.meeting.get(), first));
    RETURN_IF_CUDA_ERROR(cudaStreamWaitEvent(then, held_.meeting.get()));
    return absl::OkStatus();
  }

  absl::Status Transfer(void* to, const void* from, int64_t bytes, cudaMemcpyKind kind) {
    if (bytes == 0) return absl::OkStatus();
    return ToStatus(cudaMemcpyAsync(to, from, bytes, kind, Queue()), "copying GPU memory");
  }

  absl::StatusOr<void*> AllocateRaw(int64_t bytes) override {
    Queue();
    void* data = nullptr;
    RETURN_IF_ERROR(
        ToStatus(cudaMallocFromPoolAsync(&data, bytes, held_.pool.get(), held_.own.get()),
                 absl::StrCat("allocating ", bytes, " bytes on ", info().name)));
    return data;
  }
  void FreeRaw(void* data) override {
    Queue();
    cudaFreeAsync(data, held_.own.get());
  }

  const Resources held_;
  cudaStream_t main_ = held_.own.get();
  std::atomic<cudaStream_t> queue_ = main_;  // Threads that only allocate read it too.
  std::atomic<std::thread::id> holder_;      // The thread whose launches are held back, if any.
  HeldLaunches launches_;
  absl::Status* launched_ = nullptr;
};

absl::StatusOr<DeviceInfo> Describe(int ordinal) {
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    return absl::FailedPreconditionError(
        absl::StrCat("no GPU can be used (", cudaGetErrorString(error),
                     "). Check the driver with nvidia-smi, or use --device cpu"));
  }
  if (ordinal < 0 || ordinal >= count) {
    return absl::InvalidArgumentError(
        absl::StrCat("GPU ", ordinal, " was asked for, but ", count, " are visible"));
  }
  cudaDeviceProp properties{};
  RETURN_IF_CUDA_ERROR(cudaGetDeviceProperties(&properties, ordinal));
  return DeviceInfo{
      .kind = DeviceKind::kCuda,
      .ordinal = ordinal,
      .name = properties.name,
      .uuid = absl::BytesToHexString({properties.uuid.bytes, sizeof properties.uuid.bytes}),
      .compute_capability = properties.major * 10 + properties.minor,
      .processors = properties.multiProcessorCount,
      .shared_memory_per_block = static_cast<int64_t>(properties.sharedMemPerBlockOptin),
      .total_memory = static_cast<int64_t>(properties.totalGlobalMem),
      .has_cudnn = cudnn::IsInstalled()};
}

absl::StatusOr<UniquePool> CreatePool(int ordinal) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = ordinal;
  cudaMemPool_t handle = nullptr;
  RETURN_IF_CUDA_ERROR(cudaMemPoolCreate(&handle, &properties));
  UniquePool pool(handle);
  uint64_t keep = std::numeric_limits<uint64_t>::max();  // The budget already bounds it.
  RETURN_IF_CUDA_ERROR(cudaMemPoolSetAttribute(handle, cudaMemPoolAttrReleaseThreshold, &keep));
  return pool;
}

}  // namespace

cudaStream_t Activate(Device& device) { return static_cast<CudaDevice&>(device).Queue(); }

cudaError_t Launch(Device& device, const KernelLaunch& launch,
                   std::span<const std::byte> argument) {
  return static_cast<CudaDevice&>(device).Launch(launch, argument);
}

void SetMainQueue(Device& device, std::optional<cudaStream_t> stream) {
  static_cast<CudaDevice&>(device).SetMainQueue(stream);
}

int64_t CountGraphLaunches(const Device& device) {
  return static_cast<const CudaDevice&>(device).graph_launches();
}

absl::Status ReleaseSpareMemory(Device& device) {
  return static_cast<CudaDevice&>(device).ReleaseSpareMemory();
}

absl::StatusOr<std::unique_ptr<Device>> Open(const DeviceOptions& options) {
  ASSIGN_OR_RETURN(DeviceInfo info, Describe(options.ordinal));
  RETURN_IF_ERROR(CheckGpuIsServed(info, WithCompiledPtx(info, kBuiltFor, EmbeddedPtx())));
  RETURN_IF_CUDA_ERROR(cudaSetDevice(options.ordinal));
  CudaDevice::Resources resources;
  ASSIGN_OR_RETURN(resources.own, CreateStream(Priority::kNormal));
  ASSIGN_OR_RETURN(resources.side, CreateStream(Priority::kNormal));
  ASSIGN_OR_RETURN(resources.meeting, CreateEvent(Timing::kOff));
  ASSIGN_OR_RETURN(resources.pool, CreatePool(options.ordinal));
  void* pinned = nullptr;
  RETURN_IF_CUDA_ERROR(cudaMallocHost(&pinned, kPinnedBytes));
  resources.pinned.reset(static_cast<std::byte*>(pinned));

  // Each process also needs room for its context, NCCL and cuBLAS.
  constexpr int64_t kOverhead = int64_t{3} << 29;
  const int64_t share = info.total_memory / 20 * 19 / options.sharers;
  const int64_t budget =
      options.memory_budget > 0 ? options.memory_budget : std::max(share - kOverhead, share / 4);
  return std::make_unique<CudaDevice>(std::move(info), budget, std::move(resources));
}

int CountGpus() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

}  // namespace ringattn::kernels::cuda
