// The small kernels behind Device's CopyHeads, Merge, FillNormal and AllFinite, and a pause.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/device.h"

namespace ringattn::kernels::cuda {

cudaError_t LaunchCopyHeads(const HeadCopy& copy, cudaStream_t stream);
cudaError_t LaunchCopyManyHeads(std::span<const HeadCopy> copies, cudaStream_t stream);
cudaError_t LaunchMerge(const PartialResults& merge, cudaStream_t stream);
cudaError_t LaunchFillNormal(void* to, DType dtype, int64_t count, uint64_t seed,
                             cudaStream_t stream);
// Sets `*found`, which may be pinned host memory, if a value is NaN or infinite. `values` is
// aligned to 16 bytes.
cudaError_t LaunchFindNonFinite(const void* values, DType dtype, int64_t count, bool* found,
                                cudaStream_t stream);

// Holds up `stream` for a few microseconds, with one thread.
cudaError_t LaunchPause(cudaStream_t stream);

}  // namespace ringattn::kernels::cuda
