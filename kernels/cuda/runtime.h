// The CUDA runtime behind statuses and owning types.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/status_macros.h"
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

// Makes `device`, which is a GPU, current on this thread, and returns its queue.
cudaStream_t Activate(Device& device);

// A driver function, found at run time so that the program starts on a host with no driver.
absl::StatusOr<void*> DriverEntryPoint(const char* name, unsigned cuda_version);

}  // namespace ringattn::kernels::cuda
