// The last kernel of a pass whose results nobody waits for on the host.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace ringattn::kernels::cuda {

// In host memory that the GPU maps.
struct PassSignals {
  uint32_t completed;  // How many passes have ended.
  uint32_t failed;     // Set before transfers are cut short.
};

// Counts a pass as ended. After a failure it trips a device-side assertion instead, so
// that no later work on this GPU can read the results.
cudaError_t LaunchPassEnd(PassSignals* signals, cudaStream_t stream);

}  // namespace ringattn::kernels::cuda
