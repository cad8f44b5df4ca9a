// What the kernels of logits.h and experts.h share.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/cuda/runtime.h"

namespace ringattn::kernels::decoder_cuda {

// Neighbouring values that a thread loads or stores together.
template <typename T, int N>
struct alignas(sizeof(T) * N) Run {
  using Element = T;
  static constexpr int kSize = N;
  T values[N];
};

// Calls `launch` with the widest Run of `dtype` into which rows of `width` values divide.
template <typename Launch>
absl::Status LaunchFor(DType dtype, int width, const Launch& launch) {
  const auto launch_for = [&](auto element) {
    using T = decltype(element);
    constexpr int kWide = 16 / sizeof(T);
    if (width % kWide == 0) return launch(Run<T, kWide>());
    return launch(Run<T, 1>());
  };
  if (dtype == DType::kF32) launch_for(float());
  if (dtype == DType::kF16) launch_for(__half());
  if (dtype == DType::kBF16) launch_for(__nv_bfloat16());
  return cuda::ToStatus(cudaGetLastError(), "launching a decoder's kernel");
}

__device__ inline int64_t GlobalThread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

}  // namespace ringattn::kernels::decoder_cuda
