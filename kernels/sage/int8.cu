// Turns Q and K into INT8. Both are first rotated alike, which changes no product, but spreads a
// channel of outliers over the 31 beside it.
#include "kernels/sage/chunk.cuh"

namespace ringattn::kernels::sage {
namespace {

constexpr int kThreadRows = 4;
constexpr int kSliceRows = kThreadRows * kRowsAtOnce;  // A block's part of a chunk.
constexpr int kSlices = kChunkRows / kSliceRows;
constexpr int kRotatedChannels = 32;
constexpr float kLargestInt8 = 127;

// A Hadamard transform of each 32 channels, after arbitrary signs that keep smooth rows from piling
// up in one channel. It multiplies products by kRotatedChannels.
__device__ void Rotate(Channels& x) {
  constexpr uint32_t kSigns = 0x6C8E95A7;
  const uint32_t signs = kSigns >> FirstChannel() % kRotatedChannels;
#pragma unroll
  for (int c = 0; c < kChannels; ++c) x[c] *= (signs >> c & 1) != 0 ? -1.0F : 1.0F;
#pragma unroll
  for (int step = 1; step < kChannels; step *= 2) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if ((c & step) != 0) continue;
      const float difference = x[c] - x[c + step];
      x[c] += x[c + step];
      x[c + step] = difference;
    }
  }
#pragma unroll
  for (int step = 1; step < kRotatedChannels / kChannels; step *= 2) {
    const float sign = (threadIdx.x & step) != 0 ? -1.0F : 1.0F;
#pragma unroll
    for (float& value : x) value = fmaf(value, sign, __shfl_xor_sync(~0U, value, step));
  }
}

// This thread's rows of a slice.
class Slice {
 public:
  Channels rows[kThreadRows];

  __device__ static int FirstRow() { return static_cast<int>(blockIdx.x % kSlices) * kSliceRows; }
  // In the chunk.
  __device__ static int Row(int i) { return FirstRow() + ThreadRow() * kThreadRows + i; }

  template <typename T>
  __device__ explicit Slice(const Chunk<T>& chunk) {
    uint4 loaded[kThreadRows];
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) loaded[i] = chunk.Load(Row(i));
#pragma unroll
    for (int i = 0; i < kThreadRows * kChannels; ++i) {
      rows[i / kChannels][i % kChannels] = chunk.Channel(loaded[i / kChannels], i % kChannels);
    }
  }

  // For the whole block. Magnitudes are compared as bits, by which a NaN is the largest, and so
  // reaches the results through its scale.
  __device__ void RotateAndMeasure(int block) {
    constexpr int kWarpRows = kSliceRows / kWarps;
    __shared__ uint32_t by_warp[kWarps];
    uint32_t all = 0;
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      Rotate(rows[i]);
      largest_[i] = __float_as_uint(1e-30F);  // Rows of zeros need a scale too.
#pragma unroll
      for (const float value : rows[i])
        largest_[i] = max(largest_[i], __float_as_uint(fabsf(value)));
      all = max(all, largest_[i]);
    }
    if (block == 1) {
#pragma unroll
      for (uint32_t& largest : largest_) {
#pragma unroll
        for (int step = 1; step < kRowThreads; step *= 2) {
          largest = max(largest, __shfl_xor_sync(~0U, largest, step));
        }
      }
      return;
    }
    by_warp[threadIdx.x / 32] = __reduce_max_sync(~0U, all);
    __syncthreads();
    const int first = (ThreadRow() * kThreadRows & -block) / kWarpRows;
    for (int warp = first; warp < first + block / kWarpRows; ++warp) all = max(all, by_warp[warp]);
#pragma unroll
    for (uint32_t& largest : largest_) largest = all;
  }

  __device__ float Scale(int i) const { return __uint_as_float(largest_[i]) * (1 / kLargestInt8); }

  __device__ void Store(int i, void* row, const PageFormat& format) const {
    // Adding this rounds to an integer, and leaves it in the lowest bits.
    constexpr float kRounder = 0x1.8p23F;
    const float factor = __fdividef(kLargestInt8, __uint_as_float(largest_[i]));
    const auto pair = [&](int c) {
      return __byte_perm(__float_as_uint(fmaf(rows[i][c], factor, kRounder)),
                         __float_as_uint(fmaf(rows[i][c + 1], factor, kRounder)), 0x40);
    };
    if (FirstChannel() >= format.k_size) return;
    static_cast<uint2*>(row)[FirstChannel() / kChannels] = {__byte_perm(pair(0), pair(2), 0x5410),
                                                            __byte_perm(pair(4), pair(6), 0x5410)};
  }

 private:
  uint32_t largest_[kThreadRows];
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    QuantizeQ(Source source, Scaling scaling, QueryTarget target) {
  const Chunk<T> chunk(source, blockIdx.x / kSlices);
  BeginStage();
  if (Slice::FirstRow() >= chunk.range.length) return;
  Slice slice(chunk);
  const int kv_head = (target.first_head + chunk.head) / target.heads_per_kv_head -
                      target.first_head / target.heads_per_kv_head;
  alignas(16) Channels centre;
  LoadChannels(scaling.centres[int64_t{chunk.range.sequence} * scaling.kv_heads + kv_head].k,
               centre);

  float offsets[kThreadRows] = {};
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) offsets[i] = fmaf(slice.rows[i][c], centre[c], offsets[i]);
#pragma unroll
    for (int step = 1; step < kRowThreads; step *= 2) {
      offsets[i] += __shfl_xor_sync(~0U, offsets[i], step);
    }
  }
  slice.RotateAndMeasure(scaling.block);
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) {
    if (Slice::Row(i) >= chunk.range.length) continue;
    const int64_t at = int64_t{chunk.range.row + Slice::Row(i)} * source.heads + chunk.head;
    slice.Store(i, target.q + at * scaling.format.k_size, scaling.format);
    if (FirstChannel() == 0) target.scales[at] = {slice.Scale(i), offsets[i]};
  }
}

// The rest of a last page is filled with zeros.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    QuantizeK(Source source, Scaling scaling, std::byte* pages) {
  const Chunk<T> chunk(source, blockIdx.x / kSlices);
  BeginStage();
  if (Slice::FirstRow() / kPageKeys * kPageKeys >= chunk.range.length) return;
  Slice slice(chunk);
  alignas(16) Channels centre;
  LoadChannels(scaling.centres[int64_t{chunk.range.sequence} * source.heads + chunk.head].k,
               centre);
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) {
    if (Slice::Row(i) >= chunk.range.length) continue;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) slice.rows[i][c] -= centre[c];
  }
  slice.RotateAndMeasure(scaling.block);

  const PageFormat& format = scaling.format;
  const int64_t index = (chunk.range.paged_row + Slice::FirstRow()) / kPageKeys;
  std::byte* page = pages + (index * source.heads + chunk.head) * format.bytes();
  const int key = Slice::Row(0) % kPageKeys;
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i)
    slice.Store(i, page + KRowOf(key + i) * format.k_size, format);
  if (FirstChannel() == 0 && key % kRunKeys == 0) {
    reinterpret_cast<RunScales*>(page + format.scales_offset())[key / kRunKeys].k =
        slice.Scale(0) / kRotatedChannels;
  }
}

}  // namespace

cudaError_t LaunchQuantizeQ(const Source& q, const Scaling& scaling, const QueryTarget& target,
                            cudaStream_t stream) {
  return LaunchOver(QuantizeQ<__half>, QuantizeQ<__nv_bfloat16>, kSlices, stream, q, scaling,
                    target);
}

cudaError_t LaunchQuantizeK(const Source& k, const Scaling& scaling, std::byte* pages,
                            cudaStream_t stream) {
  return LaunchOver(QuantizeK<__half>, QuantizeK<__nv_bfloat16>, kSlices, stream, k, scaling,
                    pages);
}

}  // namespace ringattn::kernels::sage
