#include "kernels/cuda/elementwise.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "kernels/arithmetic.h"
#include "kernels/non_finite.h"
#include "kernels/random.h"

namespace ringattn::kernels::cuda {
namespace {

constexpr int kThreads = 256;

unsigned BlocksFor(int64_t count) { return std::min<int64_t>(CeilDiv(count, kThreads), 1 << 16); }

// Sizes and strides are in units.
template <typename Unit>
__device__ void CopyUnits(const HeadCopy& copy) {
  const int width = copy.heads * copy.to_size;
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < copy.rows * width;
       i += gridDim.x * kThreads) {
    const int64_t row = i / width;
    const int column = static_cast<int>(i - row * width);
    const int head = column / copy.to_size;
    const int within = column - head * copy.to_size;
    const Unit* from = static_cast<const Unit*>(copy.from.data) + row * copy.from.stride;
    static_cast<Unit*>(copy.to.data)[row * copy.to.stride + column] =
        within < copy.from_size ? from[head * copy.from_size + within] : Unit{};
  }
}

template <typename Unit>
__global__ void CopyHeads(HeadCopy copy) {
  CopyUnits<Unit>(copy);
}

// As many as a kernel's 4 KiB of arguments hold.
struct HeadCopies {
  static constexpr size_t kMost = 48;
  HeadCopy list[kMost];
};
static_assert(sizeof(HeadCopies) <= 4096);

template <typename Unit>
__global__ void CopyManyHeads(const __grid_constant__ HeadCopies copies) {
  CopyUnits<Unit>(copies.list[blockIdx.y]);
}

bool FitsWideUnits(const HeadCopy& copy) {
  const uintptr_t byte_counts =
      (copy.from.stride | copy.to.stride | copy.from_size | copy.to_size) * SizeOf(copy.dtype) |
      reinterpret_cast<uintptr_t>(copy.from.data) | reinterpret_cast<uintptr_t>(copy.to.data);
  return byte_counts % sizeof(uint4) == 0;
}

template <typename Unit>
HeadCopy InUnits(HeadCopy copy) {
  const auto to_units = [&](auto& count) { count = count * SizeOf(copy.dtype) / sizeof(Unit); };
  to_units(copy.from.stride);
  to_units(copy.to.stride);
  to_units(copy.from_size);
  to_units(copy.to_size);
  return copy;
}

template <typename Unit>
cudaError_t CopyInUnits(std::span<const HeadCopy> copies, cudaStream_t stream) {
  HeadCopies batch;
  int64_t most = 0;
  for (size_t i = 0; i < copies.size(); ++i) {
    const HeadCopy& copy = batch.list[i] = InUnits<Unit>(copies[i]);
    most = std::max(most, copy.rows * copy.heads * copy.to_size);
  }
  if (most == 0) return cudaSuccess;
  if (copies.size() == 1) {
    CopyHeads<Unit><<<BlocksFor(most), kThreads, 0, stream>>>(batch.list[0]);
  } else {
    CopyManyHeads<Unit><<<dim3(BlocksFor(most), copies.size()), kThreads, 0, stream>>>(batch);
  }
  return cudaGetLastError();
}

__device__ void Store(DType dtype, void* to, int64_t i, float value) {
  if (dtype == DType::kF32) static_cast<float*>(to)[i] = value;
  if (dtype == DType::kF16) static_cast<__half*>(to)[i] = __float2half(value);
  if (dtype == DType::kBF16) static_cast<__nv_bfloat16*>(to)[i] = __float2bfloat16(value);
}

__global__ void Merge(PartialResults merge) {
  const int64_t vectors = merge.rows * merge.heads;
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < vectors * merge.size;
       i += gridDim.x * kThreads) {
    const int64_t vector = i / merge.size;
    const int64_t column = i - vector * merge.size;
    float top = -INFINITY;
    for (int part = 0; part < merge.parts; ++part) {
      top = fmaxf(top, merge.part_lse[part * vectors + vector]);
    }
    float total = 0;
    float sum = 0;
    for (int part = 0; part < merge.parts; ++part) {
      const int64_t at = part * vectors + vector;
      if (merge.part_lse[at] == -INFINITY) continue;
      const float weight = expf(merge.part_lse[at] - top);
      total += weight;
      sum += weight * merge.part_out[at * merge.part_size + column];
    }
    Store(merge.dtype, merge.out, i, total == 0 ? 0 : sum / total);
    if (column == 0 && merge.lse != nullptr) merge.lse[vector] = top + logf(total);
  }
}

__global__ void FillNormal(void* to, DType dtype, int64_t count, uint64_t seed) {
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) {
    Store(dtype, to, i, NormalAt(seed, i));
  }
}

__global__ void FindNonFinite(const void* values, int64_t bytes, uint64_t exponents, bool* found) {
  const int64_t first = blockIdx.x * kThreads + threadIdx.x;
  const int64_t pairs = bytes / sizeof(ulonglong2);
  uint64_t bad = 0;
  for (int64_t i = first; i < pairs; i += gridDim.x * kThreads) {
    const ulonglong2 pair = static_cast<const ulonglong2*>(values)[i];
    bad |= NonFiniteIn(pair.x, exponents) | NonFiniteIn(pair.y, exponents);
  }
  // The rest goes two bytes at a time, each in its own place in a word.
  if (const int64_t at = pairs * sizeof(ulonglong2) + 2 * first; at < bytes) {
    const uint64_t bits = static_cast<const uint16_t*>(values)[at / 2];
    bad |= NonFiniteIn(bits << 8 * (at % 8), exponents);
  }
  if (__syncthreads_or(bad != 0) && threadIdx.x == 0) *found = true;
}

__global__ void Pause(unsigned nanoseconds) { __nanosleep(nanoseconds); }

}  // namespace

cudaError_t LaunchCopyHeads(const HeadCopy& copy, cudaStream_t stream) {
  return LaunchCopyManyHeads({&copy, 1}, stream);
}

cudaError_t LaunchCopyManyHeads(std::span<const HeadCopy> copies, cudaStream_t stream) {
  cudaError_t error = cudaSuccess;
  while (!copies.empty() && error == cudaSuccess) {
    const auto some = copies.first(std::min(copies.size(), HeadCopies::kMost));
    error = std::all_of(some.begin(), some.end(), FitsWideUnits)
                ? CopyInUnits<uint4>(some, stream)
                : CopyInUnits<uint16_t>(some, stream);
    copies = copies.subspan(some.size());
  }
  return error;
}

cudaError_t LaunchMerge(const PartialResults& merge, cudaStream_t stream) {
  const int64_t count = merge.rows * merge.heads * merge.size;
  if (count == 0) return cudaSuccess;
  Merge<<<BlocksFor(count), kThreads, 0, stream>>>(merge);
  return cudaGetLastError();
}

cudaError_t LaunchFillNormal(void* to, DType dtype, int64_t count, uint64_t seed,
                             cudaStream_t stream) {
  if (count == 0) return cudaSuccess;
  FillNormal<<<BlocksFor(count), kThreads, 0, stream>>>(to, dtype, count, seed);
  return cudaGetLastError();
}

cudaError_t LaunchFindNonFinite(const void* values, DType dtype, int64_t count, bool* found,
                                cudaStream_t stream) {
  if (count == 0) return cudaSuccess;
  const int64_t bytes = count * SizeOf(dtype);
  FindNonFinite<<<BlocksFor(CeilDiv(bytes, sizeof(ulonglong2))), kThreads, 0, stream>>>(
      values, bytes, ExponentBits(dtype), found);
  return cudaGetLastError();
}

cudaError_t LaunchPause(cudaStream_t stream) {
  Pause<<<1, 1, 0, stream>>>(1000);
  return cudaGetLastError();
}

}  // namespace ringattn::kernels::cuda
