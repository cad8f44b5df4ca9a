// The CUDA runtime behind statuses and owning types.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/status_macros.h"
#include "kernels/cuda/launches.h"
#include "kernels/device.h"

#define RETURN_IF_CUDA_ERROR(call) RETURN_IF_ERROR(::ringattn::kernels::cuda::ToStatus(call, #call))

namespace ringattn::kernels::cuda {

// RESOURCE_EXHAUSTED for a failed allocation, and INTERNAL for the rest.
absl::Status ToStatus(cudaError_t error, std::string_view what);

struct Destroy {
  void operator()(cudaStream_t stream) const { cudaStreamDestroy(stream); }
  void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
};
using UniqueStream = std::unique_ptr<CUstream_st, Destroy>;
using UniqueEvent = std::unique_ptr<CUevent_st, Destroy>;

enum class Priority { kNormal, kHigh };
enum class Timing { kOff, kOn };

// On the calling thread's current GPU. The stream does not wait for the default stream.
absl::StatusOr<UniqueStream> CreateStream(Priority priority);
absl::StatusOr<UniqueEvent> CreateEvent(Timing timing);

// Makes `device`, which is a GPU, current on this thread. If that fails, so does the next call.
inline void MakeCurrent(const Device& device) { cudaSetDevice(device.info().ordinal); }

// The same, and returns its queue. Any launches that this thread has held back are in it by then.
cudaStream_t Activate(Device& device);

// Queues a kernel on `device`. Within Device::LaunchTogether it is held back, and that call reports
// any failure to launch it. Any other use of the queue launches the held kernels one by one, and
// the rest of that call's work then goes as usual.
cudaError_t Launch(Device& device, const KernelLaunch& launch, std::span<const std::byte> argument);

template <typename Argument>
absl::Status Launch(Device& device, const KernelLaunch& launch, const Argument& argument,
                    std::string_view what) {
  return ToStatus(Launch(device, launch, std::as_bytes(std::span(&argument, 1))), what);
}

// A driver function, found at run time so that the program starts on a host with no driver.
absl::StatusOr<void*> DriverEntryPoint(const char* name, unsigned cuda_version);

}  // namespace ringattn::kernels::cuda
