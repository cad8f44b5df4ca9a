// A copy within one GPU that keeps to a few multiprocessors, so that attention can run beside it.
// The driver's own is a kernel too, but one that takes all of them, or waits until attention ends.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <span>

namespace ringattn::kernels::cuda {

struct ByteCopy {
  void* to;
  const void* from;
  size_t bytes;
};

// Whether there are few enough for one launch, and all are in multiples of 4 bytes.
bool FitsNarrowCopy(std::span<const ByteCopy> copies);

cudaError_t LaunchNarrowCopy(std::span<const ByteCopy> copies, int compute_capability,
                             cudaStream_t stream);

}  // namespace ringattn::kernels::cuda
