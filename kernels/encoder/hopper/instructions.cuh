// The instructions that a product needs beside those of attention.
#pragma once

#include "kernels/encoder/packs.cuh"
#include "kernels/hopper/wgmma.cuh"

namespace ringattn::kernels::encoder_cuda {

using hopper::Barrier;
using hopper::Cluster;
using hopper::E4m3;
using hopper::SharedAddress;

// From `row` and `panel` on, in both halves if the map has two.
__device__ inline void LoadPanels(void* to, const CUtensorMap& map, int row, int panel,
                                  Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %2, %4}], [%5];" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(0), "r"(row), "r"(panel), "r"(barrier.address())
      : "memory");
}

// One read of one half fills `to`, and counts on `barrier`, in both blocks of a pair.
__device__ inline void LoadPanelForPair(void* to, const CUtensorMap& map, int row, int half,
                                        int panel, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(0), "r"(row), "r"(half), "r"(panel), "r"(barrier.address()),
      "h"(uint16_t{0b11})
      : "memory");
}

// Of a panel in shared memory. Adding 1 moves it by 16 bytes.
__device__ inline uint64_t PanelDescriptor(const void* panel) {
  constexpr uint64_t kToNextEightRows = uint64_t{1024 >> 4} << 32;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return kSwizzle128 | kToNextEightRows | (1 << 16) | (SharedAddress(panel) >> 4 & 0x3FFF);
}

// Good to 20 bits.
__device__ inline float QuickSigmoid(float x) {
  float decay;
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(-1.44269504F * x));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + decay));
  return result;
}

// Good to 11 bits.
__device__ inline float CoarseTanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

template <typename T>
__device__ Pack<T, 8> AddRounded(const Pack<T, 8>& left, const Pack<T, 8>& right) {
  using Twos = Pack<std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>, 4>;
  Twos sum = BitCast<Twos>(left);
  for (int i = 0; i < 4; ++i)
    sum.values[i] = __hadd2(sum.values[i], BitCast<Twos>(right).values[i]);
  return BitCast<Pack<T, 8>>(sum);
}

// The cache does the addition, so the thread waits for nothing.
template <typename T>
__device__ void AddInMemory(Pack<T, 8>* to, const Pack<T, 8>& values) {
  const uint4 bits = BitCast<uint4>(values);
  if constexpr (std::is_same_v<T, __half>) {
    asm volatile("red.global.add.noftz.v4.f16x2 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(bits.x),
                 "r"(bits.y), "r"(bits.z), "r"(bits.w)
                 : "memory");
  } else {
    asm volatile("red.global.add.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(bits.x),
                 "r"(bits.y), "r"(bits.z), "r"(bits.w)
                 : "memory");
  }
}

// d = A * transpose(B), plus d if `add`, for 32 bytes of depth. Both are in shared memory.
// clang-format off
#define RINGATTN_BIND(i) "+f"(d[i])
#define RINGATTN_MULTIPLY_AS(types, layouts, n, i0, i1, i2)                                   \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %" #i2 ", 0;\n"                          \
               "wgmma.mma_async.sync.aligned.m64n" #n types " {" RINGATTN_NAMES_##n "}, %" #i0 \
               ", %" #i1 ", add, 1, 1" layouts ";\n}"                                         \
               : RINGATTN_ACCUMULATOR_##n : "l"(a), "l"(b), "r"(int{add}))
#define RINGATTN_DEFINE_MULTIPLY(n, ...)                                                      \
  template <typename In>                                                                      \
  __device__ void MultiplyAdd(float (&d)[n / 2], uint64_t a, uint64_t b, bool add) {          \
    if constexpr (std::is_same_v<In, E4m3>)                                                   \
      RINGATTN_MULTIPLY_AS("k32.f32.e4m3.e4m3", "", n, __VA_ARGS__);                          \
    else if constexpr (std::is_same_v<In, __half>)                                            \
      RINGATTN_MULTIPLY_AS("k16.f32.f16.f16", ", 0, 0", n, __VA_ARGS__);                      \
    else                                                                                      \
      RINGATTN_MULTIPLY_AS("k16.f32.bf16.bf16", ", 0, 0", n, __VA_ARGS__);                    \
  }
RINGATTN_DEFINE_MULTIPLY(32, 16, 17, 18)
RINGATTN_DEFINE_MULTIPLY(64, 32, 33, 34)
RINGATTN_DEFINE_MULTIPLY(96, 48, 49, 50)
RINGATTN_DEFINE_MULTIPLY(128, 64, 65, 66)
RINGATTN_DEFINE_MULTIPLY(192, 96, 97, 98)
RINGATTN_DEFINE_MULTIPLY(256, 128, 129, 130)
#undef RINGATTN_BIND
// clang-format on

}  // namespace ringattn::kernels::encoder_cuda
