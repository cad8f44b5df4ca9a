// Turns V into E4M3, transposed: the 8-bit tensor cores read both operands along the depth.
#include "kernels/sage/chunk.cuh"

namespace ringattn::kernels::sage {
namespace {

constexpr int kRuns = kPageKeys / kRunKeys;
constexpr int kPageWarps = kWarps * kPageKeys / kChunkRows;
constexpr int kThreadKeys = 4;  // Of each run. Together they are 16 neighbouring columns.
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
    const int warp = static_cast<int>(threadIdx.x / 32);
    const int page = warp / kPageWarps;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      parts[page][run][warp % kPageWarps] = __reduce_max_sync(~0U, __float_as_uint(own[run]));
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

// The rest of a last page is filled with zeros.
template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    QuantizeV(Source source, Scaling scaling, std::byte* pages) {
  // Last chunk first: the summaries have left those in the cache.
  const Chunk<T> chunk(source, gridDim.x - 1 - blockIdx.x);
  BeginStage();
  const int first_row = static_cast<int>(threadIdx.x) / (32 * kPageWarps) * kPageKeys;
  const int first_key = ThreadRow() * kThreadKeys % kRunKeys;
  const auto row = [&](int run, int key) { return first_row + run * kRunKeys + first_key + key; };
  uint4 loaded[kRuns][kThreadKeys];
#pragma unroll
  for (int i = 0; i < kRuns * kThreadKeys; ++i) {
    loaded[i / kThreadKeys][i % kThreadKeys] = chunk.Load(row(i / kThreadKeys, i % kThreadKeys));
  }
  alignas(16) Channels centre;
  LoadChannels(scaling.centres[int64_t{chunk.range.sequence} * source.heads + chunk.head].v,
               centre);
  const auto value = [&](int run, int key, int c) {
    const float given = chunk.Channel(loaded[run][key], c);
    return row(run, key) < chunk.range.length ? given - centre[c] : given;
  };

  float own[kRuns] = {};
#pragma unroll
  for (int i = 0; i < kRuns * kThreadKeys; ++i) {
    const int run = i / kThreadKeys;
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      own[run] = fmaxf(own[run], fabsf(value(run, i % kThreadKeys, c)));
    // Working the values out again takes fewer registers than keeping them.
    uint4& kept = loaded[run][i % kThreadKeys];
    asm volatile("" : "+r"(kept.x), "+r"(kept.y), "+r"(kept.z), "+r"(kept.w));
  }
  const Magnitudes largest(own, scaling.block);

  const PageFormat& format = scaling.format;
  if (first_row >= chunk.range.length || FirstChannel() >= format.v_size) return;
  const int64_t index = (chunk.range.paged_row + first_row) / kPageKeys;
  std::byte* page = pages + (index * source.heads + chunk.head) * format.bytes();
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    const auto pack = [&](int run) {
      const float factor = __fdividef(kLargestE4m3, largest.of_page) * largest.Boost(run);
      return PackE4m3(value(run, 0, c) * factor, value(run, 1, c) * factor,
                      value(run, 2, c) * factor, value(run, 3, c) * factor);
    };
    std::byte* column = page + format.v_offset() + VColumnOf(first_key);
    *reinterpret_cast<uint4*>(column + (FirstChannel() + c) * kPageKeys) = {pack(0), pack(1),
                                                                            pack(2), pack(3)};
  }
  if (FirstChannel() != 0) return;
  auto* boosts = reinterpret_cast<uint32_t*>(page + format.boosts_offset() + VColumnOf(first_key));
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const float boost = largest.Boost(run);
    boosts[run] = PackE4m3(boost, boost, boost, boost);
    if (first_key != 0) continue;
    RunScales& scales = reinterpret_cast<RunScales*>(page + format.scales_offset())[run];
    scales.v = largest.of_page * (1 / kLargestE4m3);
    scales.log2_boost = static_cast<float>(largest.doublings[run]);
  }
}

}  // namespace

cudaError_t LaunchQuantizeV(const Source& v, const Scaling& scaling, std::byte* pages,
                            cudaStream_t stream) {
  return LaunchOver(QuantizeV<__half>, QuantizeV<__nv_bfloat16>, 1, stream, v, scaling, pages);
}

}  // namespace ringattn::kernels::sage
