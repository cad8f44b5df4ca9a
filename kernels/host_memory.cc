#include "kernels/host_memory.h"

#include "base/status_macros.h"
#ifdef RINGATTN_CUDA
#include "kernels/cuda/runtime.h"
#endif

namespace ringattn::kernels {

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
