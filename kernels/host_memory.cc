#include "kernels/host_memory.h"

#include "base/status_macros.h"
#ifdef RINGATTN_CUDA
#include "kernels/cuda/runtime.h"
#endif

namespace ringattn::kernels {
namespace {

class CpuUploadQueue final : public UploadQueue {
 public:
  explicit CpuUploadQueue(Device& device) : device_(device) {}

  absl::Status Start(void* to, std::span<const std::byte> from) override {
    return device_.Upload(to, from.data(), std::ssize(from));
  }
  absl::Status Await() override { return absl::OkStatus(); }

 private:
  Device& device_;
};

#ifdef RINGATTN_CUDA
class CudaUploadQueue final : public UploadQueue {
 public:
  CudaUploadQueue(Device& device, cuda::UniqueStream stream, cuda::UniqueEvent meeting)
      : device_(device), stream_(std::move(stream)), meeting_(std::move(meeting)) {}
  ~CudaUploadQueue() override {
    cuda::Activate(device_);
    cudaStreamSynchronize(stream_.get());
  }

  absl::Status Start(void* to, std::span<const std::byte> from) override {
    RETURN_IF_ERROR(Order(cuda::Activate(device_), stream_.get()));
    return cuda::ToStatus(
        cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyDefault, stream_.get()),
        "copying weights to the GPU");
  }
  absl::Status Await() override { return Order(stream_.get(), cuda::Activate(device_)); }

 private:
  absl::Status Order(cudaStream_t first, cudaStream_t then) {
    RETURN_IF_CUDA_ERROR(cudaEventRecord(meeting_.get(), first));
    RETURN_IF_CUDA_ERROR(cudaStreamWaitEvent(then, meeting_.get()));
    return absl::OkStatus();
  }

  Device& device_;
  const cuda::UniqueStream stream_;
  const cuda::UniqueEvent meeting_;
};
#endif

}  // namespace

absl::StatusOr<std::unique_ptr<UploadQueue>> UploadQueue::Create(Device& device) {
#ifdef RINGATTN_CUDA
  if (device.info().kind == DeviceKind::kCuda) {
    cuda::Activate(device);
    ASSIGN_OR_RETURN(cuda::UniqueStream stream, cuda::CreateStream(cuda::Priority::kNormal));
    ASSIGN_OR_RETURN(cuda::UniqueEvent meeting, cuda::CreateEvent(cuda::Timing::kOff));
    return std::make_unique<CudaUploadQueue>(device, std::move(stream), std::move(meeting));
  }
#endif
  return std::make_unique<CpuUploadQueue>(device);
}

absl::Status PinHostMemory([[maybe_unused]] Device& device, [[maybe_unused]] std::byte* host,
                           [[maybe_unused]] int64_t bytes) {
#ifdef RINGATTN_CUDA
  if (device.info().kind == DeviceKind::kCuda) {
    cuda::Activate(device);
    RETURN_IF_CUDA_ERROR(cudaHostRegister(host, bytes, cudaHostRegisterDefault));
  }
#endif
  return absl::OkStatus();
}

void UnpinHostMemory([[maybe_unused]] Device& device, [[maybe_unused]] std::byte* host) {
#ifdef RINGATTN_CUDA
  if (device.info().kind == DeviceKind::kCuda) {
    cuda::Activate(device);
    cuda::ToStatus(cudaHostUnregister(host), "unpinning").IgnoreError();
  }
#endif
}

absl::StatusOr<std::byte*> MapHostMemory(Device& device, std::byte* host, int64_t bytes) {
  RETURN_IF_ERROR(PinHostMemory(device, host, bytes));
  void* address = host;
#ifdef RINGATTN_CUDA
  if (device.info().kind == DeviceKind::kCuda) {
    const absl::Status status =
        cuda::ToStatus(cudaHostGetDevicePointer(&address, host, 0), "mapping host memory");
    if (!status.ok()) UnpinHostMemory(device, host);
    RETURN_IF_ERROR(status);
  }
#endif
  return static_cast<std::byte*>(address);
}

absl::Status UploadRows(Device& device, std::byte* to, const std::byte* host, int64_t rows,
                        int64_t row_bytes, int64_t stride) {
#ifdef RINGATTN_CUDA
  if (device.info().kind == DeviceKind::kCuda && rows > 1) {
    return cuda::ToStatus(cudaMemcpy2DAsync(to, row_bytes, host, stride, row_bytes, rows,
                                            cudaMemcpyHostToDevice, cuda::Activate(device)),
                          "copying rows to the GPU");
  }
#endif
  for (int64_t row = 0; row < rows; ++row) {
    RETURN_IF_ERROR(device.Upload(to + row * row_bytes, host + row * stride, row_bytes));
  }
  return absl::OkStatus();
}

}  // namespace ringattn::kernels
