// What the encoder's kernels share: a thread's few neighbouring values, and arithmetic on them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "kernels/cuda/dependent_launch.cuh"
#include "kernels/encoder/fp8.h"
#include "kernels/encoder/ops.h"

namespace ringattn::kernels::encoder_cuda {

// N neighbouring elements, which are loaded or stored together.
template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
  using Element = T;
  static constexpr int kSize = N;
  T values[N];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

template <typename P>
using Floats = Pack<float, P::kSize>;

// 16-bit values are converted two at a time, which takes half the instructions.
template <typename P>
inline constexpr bool kHasPairs = sizeof(typename P::Element) == 2 && P::kSize % 2 == 0;

template <typename P>
using Pairs = Pack<uint32_t, P::kSize / 2>;

template <typename To, typename From>
__device__ To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  return reinterpret_cast<const To&>(from);
}

template <typename T>
__device__ float2 WidenPair(uint32_t bits) {
  if constexpr (std::is_same_v<T, __half>) return __half22float2(BitCast<__half2>(bits));
  return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000)};
}

template <typename T>
__device__ uint32_t NarrowPair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) return BitCast<uint32_t>(__floats2half2_rn(low, high));
  return BitCast<uint32_t>(__floats2bfloat162_rn(low, high));
}

template <typename P>
__device__ Floats<P> Widen(const P stored) {
  Floats<P> wide;
  if constexpr (kHasPairs<P>) {
    const auto pairs = BitCast<Pairs<P>>(stored);
    for (int i = 0; i < P::kSize; i += 2) {
      const float2 pair = WidenPair<typename P::Element>(pairs.values[i / 2]);
      wide[i] = pair.x;
      wide[i + 1] = pair.y;
    }
  } else {
    for (int i = 0; i < P::kSize; ++i) wide[i] = static_cast<float>(stored.values[i]);
  }
  return wide;
}

template <typename P>
__device__ P Narrow(const Floats<P>& wide) {
  if constexpr (kHasPairs<P>) {
    Pairs<P> pairs;
    for (int i = 0; i < P::kSize; i += 2) {
      pairs.values[i / 2] = NarrowPair<typename P::Element>(wide[i], wide[i + 1]);
    }
    return BitCast<P>(pairs);
  } else {
    P stored;
    for (int i = 0; i < P::kSize; ++i) stored.values[i] = static_cast<typename P::Element>(wide[i]);
    return stored;
  }
}

template <typename P>
__device__ Floats<P> Load(const void* tensor, int64_t pack) {
  return Widen(static_cast<const P*>(tensor)[pack]);
}

template <typename P>
__device__ void Store(const Floats<P>& wide, void* tensor, int64_t pack) {
  static_cast<P*>(tensor)[pack] = Narrow<P>(wide);
}

template <int N>
__device__ void operator+=(Pack<float, N>& to, const Pack<float, N>& from) {
  for (int i = 0; i < N; ++i) to[i] += from[i];
}

template <int N>
__device__ void operator*=(Pack<float, N>& to, const Pack<float, N>& from) {
  for (int i = 0; i < N; ++i) to[i] *= from[i];
}

// The sum over each run of `lanes` lanes, a power of two. The whole warp calls it.
__device__ inline float SumOverLanes(float value, int lanes = 32) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(~0U, value, distance);
  }
  return value;
}

__device__ inline float MaxOverLanes(float value, int lanes = 32) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

template <int N>
__device__ float LargestMagnitude(const Pack<float, N>& values) {
  float largest = 0;
  for (int i = 0; i < N; ++i) largest = fmaxf(largest, fabsf(values[i]));
  return largest;
}

using Fp8Pack = Pack<__nv_fp8x2_storage_t, 4>;

// Rounds values / scale. A NaN stays one, and an infinite scale makes one.
__device__ inline Fp8Pack ToFp8(const Pack<float, 8>& values, float scale) {
  const float inverse = __fdividef(1, scale);
  Fp8Pack rounded;
  for (int i = 0; i < 4; ++i) {
    rounded.values[i] = __nv_cvt_float2_to_fp8x2(
        {values[2 * i] * inverse, values[2 * i + 1] * inverse}, __NV_SATFINITE, __NV_E4M3);
  }
  return rounded;
}

__device__ inline float Gelu(float x) { return 0.5F * x * (1 + erff(x * 0.70710678F)); }
__device__ inline float Relu(float x) { return x < 0 ? 0 : x; }  // Unlike fmaxf, it keeps a NaN.

}  // namespace ringattn::kernels::encoder_cuda
