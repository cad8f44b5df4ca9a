// Warpgroup matrix products, 64 rows by N columns by 32 bytes deep, on tiles in shared memory.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "kernels/hopper/ptx.cuh"

namespace ringattn::kernels::hopper {

// 16-bit values as TMA lays them out: panels of 64 columns, whose 128-byte rows are swizzled.
template <int kRows, int kColumns>
struct alignas(1024) SharedTile {
  static constexpr int kPanelColumns = 64;
  static constexpr int kPanels = (kColumns + kPanelColumns - 1) / kPanelColumns;
  static constexpr int kRowBytes = 128;
  static constexpr int kPanelBytes = kRows * kRowBytes;
  static_assert(kRows % 8 == 0, "the swizzle pattern has 8 rows");

  uint4 panels[kPanels][kRows][kRowBytes / sizeof(uint4)];

  // The descriptor of the tile's start. Adding an offset below moves it.
  __device__ uint32_t Origin() const { return SharedAddress(this) >> 4 & 0x3FFF; }
  __device__ static constexpr uint32_t RowOffset(int row) { return row * kRowBytes >> 4; }
  __device__ static constexpr uint32_t ColumnOffset(int column) {
    return (column / kPanelColumns * kPanelBytes + column % kPanelColumns * 2) >> 4;
  }
  __device__ static uint64_t Descriptor(uint32_t start) {
    constexpr uint32_t kToNextPanel = kPanelBytes >> 4 << 16;
    constexpr uint64_t kToNextEightRows = uint64_t{RowOffset(8)} << 32;
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    return kSwizzle128 | kToNextEightRows | (start + kToNextPanel);
  }

  // What a lane gives ldmatrix or stmatrix for the 16 by 16 values from `row` and `column` on. Both
  // are multiples of 16.
  __device__ uint32_t MatricesAt(int row, int column, unsigned lane) const {
    const unsigned first = (row + lane % 16) * kRowBytes + (lane / 16 ^ lane % 8) * sizeof(uint4);
    return SharedAddress(panels[column / kPanelColumns]) + (first ^ column % kPanelColumns * 2);
  }
};

// Comes before the first product that uses registers which other instructions wrote.
__device__ inline void BeginProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void CommitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Keeps the compiler from moving uses of these registers across this point. Loops over registers
// count by index: nvcc does not always unroll one over pointers, and then keeps the array in
// memory.
template <int N>
__device__ inline void Pin(float (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int N>
__device__ inline void Pin(int32_t (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

template <int N>
__device__ inline void Pin(uint32_t (&fragments)[N][4]) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+r"(fragments[i / 4][i % 4])::"memory");
}

// Waits until only the last `kPending` committed groups are running, and so for `result`.
template <int kPending, typename T, int N>
__device__ inline void AwaitProducts(T (&result)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  Pin(result);
}

// d = A * B, plus d if kAdd. A is a descriptor, or a fragment in registers. B's rows run along the
// depth if kDepthMajor (as V's do), and otherwise along N (as K's do). In 8 bits they
// must run along N.
template <typename T, int N>
struct Wgmma;

struct E4m3;

// PTX wants every accumulator register by name, so the lists for each N are built by macros.
// clang-format off
#define RINGATTN_BIND_4(i) \
  RINGATTN_BIND(i), RINGATTN_BIND(i + 1), RINGATTN_BIND(i + 2), RINGATTN_BIND(i + 3)
#define RINGATTN_BIND_16(i) \
  RINGATTN_BIND_4(i), RINGATTN_BIND_4(i + 4), RINGATTN_BIND_4(i + 8), RINGATTN_BIND_4(i + 12)
#define RINGATTN_NAMES_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define RINGATTN_ACCUMULATOR_32 RINGATTN_BIND_16(0)
#define RINGATTN_NAMES_64 RINGATTN_NAMES_32 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define RINGATTN_ACCUMULATOR_64 RINGATTN_ACCUMULATOR_32, RINGATTN_BIND_16(16)
#define RINGATTN_NAMES_72 RINGATTN_NAMES_64 \
  ", %32, %33, %34, %35"
#define RINGATTN_ACCUMULATOR_72 RINGATTN_ACCUMULATOR_64, RINGATTN_BIND_4(32)
#define RINGATTN_NAMES_80 RINGATTN_NAMES_72 \
  ", %36, %37, %38, %39"
#define RINGATTN_ACCUMULATOR_80 RINGATTN_ACCUMULATOR_72, RINGATTN_BIND_4(36)
#define RINGATTN_NAMES_88 RINGATTN_NAMES_80 \
  ", %40, %41, %42, %43"
#define RINGATTN_ACCUMULATOR_88 RINGATTN_ACCUMULATOR_80, RINGATTN_BIND_4(40)
#define RINGATTN_NAMES_96 RINGATTN_NAMES_88 \
  ", %44, %45, %46, %47"
#define RINGATTN_ACCUMULATOR_96 RINGATTN_ACCUMULATOR_88, RINGATTN_BIND_4(44)
#define RINGATTN_NAMES_128 RINGATTN_NAMES_96 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define RINGATTN_ACCUMULATOR_128 RINGATTN_ACCUMULATOR_96, RINGATTN_BIND_16(48)
#define RINGATTN_NAMES_136 RINGATTN_NAMES_128 \
  ", %64, %65, %66, %67"
#define RINGATTN_ACCUMULATOR_136 RINGATTN_ACCUMULATOR_128, RINGATTN_BIND_4(64)
#define RINGATTN_NAMES_160 RINGATTN_NAMES_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define RINGATTN_ACCUMULATOR_160 RINGATTN_ACCUMULATOR_128, RINGATTN_BIND_16(64)
#define RINGATTN_NAMES_176 RINGATTN_NAMES_160 \
  ", %80, %81, %82, %83, %84, %85, %86, %87"
#define RINGATTN_ACCUMULATOR_176 RINGATTN_ACCUMULATOR_160, RINGATTN_BIND_4(80), RINGATTN_BIND_4(84)
#define RINGATTN_NAMES_192 RINGATTN_NAMES_176 \
  ", %88, %89, %90, %91, %92, %93, %94, %95"
#define RINGATTN_ACCUMULATOR_192 RINGATTN_ACCUMULATOR_176, RINGATTN_BIND_4(88), RINGATTN_BIND_4(92)
#define RINGATTN_NAMES_256 RINGATTN_NAMES_192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, " \
  "%111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, " \
  "%125, %126, %127"
#define RINGATTN_ACCUMULATOR_256 RINGATTN_ACCUMULATOR_192, RINGATTN_BIND_16(96), RINGATTN_BIND_16(112)

#define RINGATTN_ISSUE_AS(type, n, tail, ...)                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {"  \
               RINGATTN_NAMES_##n "}, " tail ";" : RINGATTN_ACCUMULATOR_##n : __VA_ARGS__)
#define RINGATTN_ISSUE(...)                                                          \
  if constexpr (std::is_same_v<T, __half>) RINGATTN_ISSUE_AS("f16", __VA_ARGS__);    \
  else RINGATTN_ISSUE_AS("bf16", __VA_ARGS__)

// i0 to i6 number the operands that follow the accumulator.
#define RINGATTN_DEFINE_WGMMA(n, i0, i1, i2, i3, i4, i5, i6)                                      \
  template <typename T>                                                                           \
  struct Wgmma<T, n> {                                                                            \
    template <bool kAdd, bool kDepthMajor>                                                        \
    __device__ static void Issue(float (&d)[n / 2], uint64_t a, uint64_t b) {                     \
      RINGATTN_ISSUE(n, "%" #i0 ", %" #i1 ", %" #i2 ", 1, 1, 0, %" #i3,                           \
                     "l"(a), "l"(b), "n"(int{kAdd}), "n"(int{kDepthMajor}));                      \
    }                                                                                             \
    template <bool kAdd, bool kDepthMajor>                                                        \
    __device__ static void Issue(float (&d)[n / 2], const uint32_t (&a)[4], uint64_t b) {         \
      RINGATTN_ISSUE(n, "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", %" #i5 ", 1, 1, %" #i6, \
                     "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdd}),          \
                     "n"(int{kDepthMajor}));                                                      \
    }                                                                                             \
  };

#define RINGATTN_DEFINE_E4M3(n, i0, i1, i2, i3, i4, i5)                                           \
  template <>                                                                                     \
  struct Wgmma<E4m3, n> {                                                                         \
    template <bool kAdd>                                                                          \
    __device__ static void Issue(float (&d)[n / 2], const uint32_t (&a)[4], uint64_t b) {         \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {"                   \
                   RINGATTN_NAMES_##n "}, {%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4        \
                   ", %" #i5 ", 1, 1;" : RINGATTN_ACCUMULATOR_##n                                 \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdd}));         \
    }                                                                                             \
  };

#define RINGATTN_BIND(i) "+f"(d[i])
RINGATTN_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
RINGATTN_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
RINGATTN_DEFINE_WGMMA(72, 36, 37, 38, 39, 40, 41, 42)
RINGATTN_DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
RINGATTN_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
RINGATTN_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
RINGATTN_DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
RINGATTN_DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
RINGATTN_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
RINGATTN_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
RINGATTN_DEFINE_E4M3(64, 32, 33, 34, 35, 36, 37)
RINGATTN_DEFINE_E4M3(72, 36, 37, 38, 39, 40, 41)
RINGATTN_DEFINE_E4M3(80, 40, 41, 42, 43, 44, 45)
RINGATTN_DEFINE_E4M3(88, 44, 45, 46, 47, 48, 49)
RINGATTN_DEFINE_E4M3(136, 68, 69, 70, 71, 72, 73)
#undef RINGATTN_BIND

#define RINGATTN_BIND(i) "+r"(d[i])
#define RINGATTN_ISSUE_INT8(tail, ...)                                                            \
  static_assert(!kDepthMajor);                                                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" RINGATTN_NAMES_128 "}, "     \
               tail ";" : RINGATTN_ACCUMULATOR_128 : __VA_ARGS__, "l"(b), "n"(int{kAdd}))
template <>
struct Wgmma<int8_t, 128> {
  template <bool kAdd, bool kDepthMajor>
  __device__ static void Issue(int32_t (&d)[64], uint64_t a, uint64_t b) {
    RINGATTN_ISSUE_INT8("%64, %65, %66", "l"(a));
  }
  template <bool kAdd, bool kDepthMajor>
  __device__ static void Issue(int32_t (&d)[64], const uint32_t (&a)[4], uint64_t b) {
    RINGATTN_ISSUE_INT8("{%64, %65, %66, %67}, %68, %69", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  }
};
#undef RINGATTN_BIND
// clang-format on

}  // namespace ringattn::kernels::hopper
