// Turns V into E4M3, transposed: the 8-bit tensor cores read both operands along the depth.
#pragma once

#include "kernels/sage/chunk.cuh"

namespace ringattn::kernels::sage {

inline constexpr int kRuns = kPageKeys / kRunKeys;
inline constexpr int kPageWarps = kWarps * kPageKeys / kChunkRows;
inline constexpr int kThreadKeys = 4;  // Of each run. Together they are 16 neighbouring columns.
static_assert(kRuns * kWarps == 32, "a lane for each warp's part of each run");

// `a` becomes the lowest byte. Values beyond the largest become the largest.
__device__ inline uint32_t PackE4m3(float a, float b, float c, float d) {
  uint32_t packed;
  asm("{\n.reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};\n}"
      : "=r"(packed)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return packed;
}

// The page's largest magnitude, and the boost that each run's block of rows has room for.
struct Magnitudes {
  // Weights are divided by the boost, and have only so much range themselves.
  static constexpr int kMostDoublings = 4;

  float of_page;
  int doublings[kRuns];

  // For the whole block, from each thread's own.
  __device__ Magnitudes(const float (&own)[kRuns], int block) {
    __shared__ uint32_t parts[kWarps / kPageWarps][kRuns][kPageWarps];
    const int page = Warp() / kPageWarps;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      parts[page][run][Warp() % kPageWarps] = __reduce_max_sync(~0U, __float_as_uint(own[run]));
    }
    __syncthreads();
    const auto widen = [](float largest, int keys) {
      for (int step = 1; step < keys / kRunKeys * kPageWarps; step *= 2) {
        largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, step));
      }
      return largest;
    };
    const float of_block = widen(__uint_as_float((&parts[0][0][0])[threadIdx.x % 32]), block);
    const int lane = page * kRuns * kPageWarps;
    of_page = fmaxf(__shfl_sync(~0U, widen(of_block, kPageKeys), lane), 1e-30F);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      // The difference of two floats' bits holds the whole part of log2 of their ratio.
      const float of_run = __shfl_sync(~0U, of_block, lane + run * kPageWarps);
      doublings[run] =
          min((__float_as_int(of_page) - __float_as_int(of_run)) >> 23, kMostDoublings);
    }
  }

  __device__ float Boost(int run) const { return static_cast<float>(1 << doublings[run]); }
};

// A warp takes 32 channels of a page.
template <typename T>
__device__ void QuantizeV(const Arguments& arguments, const Chunk& chunk) {
  const HeadRows<T> rows = chunk.RowsOf<T>(arguments.v);
  const int first_row = Warp() / kPageWarps * kPageKeys;
  const int first_key = Quad() * kThreadKeys;
  const int first_channel = Warp() % kPageWarps * kQuadChannels + InQuad() * kChannels;
  const auto row = [&](int run, int key) { return first_row + run * kRunKeys + first_key + key; };
  Channels<T> held[kRuns][kThreadKeys];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
#pragma unroll
    for (int key = 0; key < kThreadKeys; ++key) {
      held[run][key] = rows.Load(row(run, key), first_channel);
    }
  }
  AwaitEarlierKernels();
  const auto shift =
      Channels<T>::ShiftsTo(chunk.CentresOf(arguments, chunk.head).v + first_channel);

  float own[kRuns];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    auto most = Channels<T>().Get(0);
#pragma unroll
    for (int key = 0; key < kThreadKeys; ++key) {
      held[run][key].HalveAndAdd(shift, row(run, key) < chunk.range.length);
#pragma unroll
      for (int i = 0; i < kChannels / 2; ++i) most = __hmax2(most, __habs2(held[run][key].Get(i)));
    }
    own[run] = __hmax(most.x, most.y);
  }
  const Magnitudes largest(own, arguments.v.block);

  const PageFormat& format = arguments.format;
  if (!chunk.HasPage(first_row) || first_channel >= format.v_size) return;
  std::byte* page = chunk.PageOf(arguments, first_row);
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    const auto pack = [&](int run) {
      const float factor = __fdividef(kLargestE4m3, largest.of_page) * largest.Boost(run);
      return PackE4m3(held[run][0][c] * factor, held[run][1][c] * factor, held[run][2][c] * factor,
                      held[run][3][c] * factor);
    };
    std::byte* column = page + format.v_offset() + VColumnOf(first_key);
    *reinterpret_cast<uint4*>(column + (first_channel + c) * kPageKeys) = {pack(0), pack(1),
                                                                           pack(2), pack(3)};
  }
  if (first_channel != 0) return;
  auto* boosts = reinterpret_cast<uint32_t*>(page + format.boosts_offset() + VColumnOf(first_key));
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const float boost = largest.Boost(run);
    boosts[run] = PackE4m3(boost, boost, boost, boost);
    if (first_key != 0) continue;
    RunScales& scales = reinterpret_cast<RunScales*>(page + format.scales_offset())[run];
    scales.v = largest.of_page * (2 / kLargestE4m3);
    scales.log2_boost = static_cast<float>(largest.doublings[run]);
  }
}

}  // namespace ringattn::kernels::sage
