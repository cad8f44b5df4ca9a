// Eight neighbouring channels of a row, in 16 bits, and arithmetic on them two at a time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "kernels/sage/stages.h"

namespace ringattn::kernels::sage {

inline constexpr int kChannels = 8;

template <typename T>
struct alignas(16) Channels {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

  uint32_t bits[kChannels / 2] = {};

  // What HalveAndAdd takes to give half of the distance from these centres. Unlike the whole
  // distance, that cannot overflow. T holds each shift exactly.
  __device__ static Channels ShiftsTo(const float* centres) {
    Channels shifts;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float4 four = reinterpret_cast<const float4*>(centres)[i];
      shifts.Set(2 * i, Pair(T(-0.5F * four.x), T(-0.5F * four.y)));
      shifts.Set(2 * i + 1, Pair(T(-0.5F * four.z), T(-0.5F * four.w)));
    }
    return shifts;
  }

  __device__ Pair Get(int pair) const { return reinterpret_cast<const Pair&>(bits[pair]); }
  __device__ void Set(int pair, Pair value) { bits[pair] = reinterpret_cast<uint32_t&>(value); }

  __device__ float operator[](int channel) const {
    const uint32_t pair = bits[channel / 2];
    if constexpr (std::is_same_v<T, __half>) {
      return __half2float(__ushort_as_half(static_cast<uint16_t>(pair >> channel % 2 * 16)));
    } else {
      return __uint_as_float(channel % 2 == 0 ? pair << 16 : pair & 0xFFFF0000);
    }
  }

  __device__ void HalveAndAdd(const Channels& shifts, bool wanted) {
    constexpr uint32_t kHalves = std::is_same_v<T, __half> ? 0x38003800 : 0x3F003F00;
    const Pair halves = Channels{{kHalves}}.Get(0);
#pragma unroll
    for (int i = 0; i < kChannels / 2; ++i) {
      if (wanted) Set(i, __hfma2(Get(i), halves, shifts.Get(i)));
    }
  }
};

// One head of some rows of a tensor.
template <typename T>
class HeadRows {
 public:
  __device__ HeadRows(const Source& source, int head, int first_row, int rows)
      : rows_(rows),
        size_(source.size),
        stride_(source.rows.stride),
        first_(static_cast<const T*>(source.rows.data) + first_row * stride_ + head * size_) {
    // Each value is read once, so it should not push the results out of the cache.
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy_));
  }

  // Zeros, beyond the rows or the head's channels.
  __device__ Channels<T> Load(int row, int channel) const {
    Channels<T> to;
    asm volatile(
        "{\n.reg .pred exists;\nsetp.ne.b32 exists, %6, 0;\n"
        "@exists ld.global.cg.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %5;\n}"
        : "+r"(to.bits[0]), "+r"(to.bits[1]), "+r"(to.bits[2]), "+r"(to.bits[3])
        : "l"(first_ + row * stride_ + channel), "l"(policy_),
          "r"(int{(row < rows_) & (channel < size_)}));
    return to;
  }

 private:
  const int rows_;
  const int size_;
  const int64_t stride_;
  const T* const first_;
  uint64_t policy_;
};

}  // namespace ringattn::kernels::sage
