// Each stage is a programmatic dependent of the one before, so that it is ready when that one ends.
//
// Only Summarize waits for earlier kernels before it lets the next start. So the later stages may
// read Q, K and V at once, and wait only for the summaries and the centres.
#pragma once

#include <climits>
#include <type_traits>

#include "kernels/cuda/dependent_launch.cuh"
#include "kernels/sage/stages.h"

namespace ringattn::kernels::sage {

inline constexpr int kThreads = 256;

// Launches the kernel for the tensors' type.
template <typename... Rest>
cudaError_t Launch(void (*f16)(Arguments, Rest...), void (*bf16)(Arguments, Rest...),
                   int64_t blocks, int threads, cudaStream_t stream, const Arguments& arguments,
                   std::type_identity_t<Rest>... rest) {
  if (blocks == 0) return cudaSuccess;
  if (blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  cudaLaunchAttribute dependent{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(blocks),
                                  .blockDim = dim3(threads),
                                  .stream = stream,
                                  .attrs = &dependent,
                                  .numAttrs = 1};
  return cudaLaunchKernelEx(&config, arguments.dtype == DType::kF16 ? f16 : bf16, arguments,
                            rest...);
}

}  // namespace ringattn::kernels::sage
