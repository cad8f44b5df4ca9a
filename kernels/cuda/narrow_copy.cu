#include <algorithm>
#include <cstdint>

#include "kernels/cuda/narrow_copy.h"

namespace ringattn::kernels::cuda {
namespace {

// Together they move bytes about as fast as NVLink does.
constexpr int kBlocks = 8;
constexpr int kThreads = 1024;
constexpr int kLoadsInFlight = 8;
constexpr int kMaxCopies = 128;

struct Copies {
  ByteCopy list[kMaxCopies];
  int count;
};

template <typename Unit>
__host__ __device__ bool IsInUnitsOf(const ByteCopy& copy) {
  const auto to = reinterpret_cast<uintptr_t>(copy.to);
  return (to | reinterpret_cast<uintptr_t>(copy.from) | copy.bytes) % sizeof(Unit) == 0;
}

// Blocks take turns, and carry on from one copy to the next. `turn` is this block's place in line.
template <typename Unit>
__device__ void CopyUnits(const ByteCopy& copy, size_t& turn) {
  constexpr size_t kBlockUnits = kLoadsInFlight * kThreads;
  auto* to = static_cast<Unit*>(copy.to);
  const auto* from = static_cast<const Unit*>(copy.from);
  const size_t units = copy.bytes / sizeof(Unit);
  const size_t turns = (units + kBlockUnits - 1) / kBlockUnits;
  for (; turn < turns; turn += gridDim.x) {
    const size_t at = turn * kBlockUnits + threadIdx.x;
    Unit values[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (at + i * kThreads < units) values[i] = __ldcs(from + at + i * kThreads);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (at + i * kThreads < units) __stcs(to + at + i * kThreads, values[i]);
    }
  }
  turn -= turns;
}

__global__ void __launch_bounds__(kThreads) NarrowCopy(const __grid_constant__ Copies copies) {
  size_t turn = blockIdx.x;
  for (int c = 0; c < copies.count; ++c) {
    const ByteCopy& copy = copies.list[c];
    IsInUnitsOf<uint4>(copy) ? CopyUnits<uint4>(copy, turn) : CopyUnits<uint32_t>(copy, turn);
  }
}

}  // namespace

bool FitsNarrowCopy(std::span<const ByteCopy> copies) {
  return copies.size() <= kMaxCopies &&
         std::all_of(copies.begin(), copies.end(), IsInUnitsOf<uint32_t>);
}

cudaError_t LaunchNarrowCopy(std::span<const ByteCopy> copies, int compute_capability,
                             cudaStream_t stream) {
  Copies arguments{.count = static_cast<int>(copies.size())};
  std::copy(copies.begin(), copies.end(), arguments.list);
  // In pairs, as attention's blocks are, so that none of those is left without a partner.
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {2, 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(kBlocks),
                                  .blockDim = dim3(kThreads),
                                  .stream = stream,
                                  .attrs = &cluster,
                                  .numAttrs = compute_capability >= 90 ? 1U : 0U};
  return cudaLaunchKernelEx(&config, NarrowCopy, arguments);
}

}  // namespace ringattn::kernels::cuda
