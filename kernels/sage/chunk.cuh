// One head of one chunk of rows, as a block's threads read it: 16 threads a row, 8 channels each.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <climits>
#include <type_traits>

#include "kernels/cuda/dependent_launch.cuh"
#include "kernels/sage/stages.h"

namespace ringattn::kernels::sage {

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / 32;
inline constexpr int kChannels = 8;
inline constexpr int kRowThreads = kLargestQuantizedHead / kChannels;
inline constexpr int kRowsAtOnce = kThreads / kRowThreads;

using Channels = float[kChannels];

__device__ inline int FirstChannel() {
  return static_cast<int>(threadIdx.x) % kRowThreads * kChannels;
}
__device__ inline int ThreadRow() { return static_cast<int>(threadIdx.x) / kRowThreads; }

__device__ inline void LoadChannels(const float* all, Channels& own) {
  *reinterpret_cast<float4*>(own) = *reinterpret_cast<const float4*>(all + FirstChannel());
  *reinterpret_cast<float4*>(own + 4) = *reinterpret_cast<const float4*>(all + FirstChannel() + 4);
}

template <typename T>
class Chunk {
 public:
  // Heads count fastest, so that neighbouring blocks read neighbouring memory.
  __device__ Chunk(const Source& source, unsigned index)
      : range(source.chunks[index / source.heads]),
        head(static_cast<int>(index % source.heads)),
        stride_(source.rows.stride),
        readable_(FirstChannel() < source.size ? range.length : 0),
        first_(static_cast<const T*>(source.rows.data) + range.row * stride_ + head * source.size +
               FirstChannel()) {}

  // Zeros, beyond the chunk's rows or the head's channels.
  __device__ uint4 Load(int row) const {
    return row < readable_ ? __ldcg(reinterpret_cast<const uint4*>(first_ + row * stride_))
                           : uint4{};
  }

  __device__ static float Channel(const uint4& loaded, int channel) {
    const uint32_t pair = (&loaded.x)[channel / 2];
    if constexpr (std::is_same_v<T, __half>) {
      return __half2float(__ushort_as_half(static_cast<uint16_t>(pair >> channel % 2 * 16)));
    } else {
      return __uint_as_float(channel % 2 == 0 ? pair << 16 : pair & 0xFFFF0000);
    }
  }

  const TokenRun range;
  const int head;

 private:
  const int64_t stride_;
  const int readable_;
  const T* const first_;
};

// Each stage is a programmatic dependent of the one before, so that it is ready when that one ends.
template <typename... Arguments>
cudaError_t Launch(void (*kernel)(Arguments...), int64_t blocks, int threads, cudaStream_t stream,
                   std::type_identity_t<Arguments>... arguments) {
  if (blocks == 0) return cudaSuccess;
  if (blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  cudaLaunchAttribute dependent{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(blocks),
                                  .blockDim = dim3(threads),
                                  .stream = stream,
                                  .attrs = &dependent,
                                  .numAttrs = 1};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// What every stage begins with.
__device__ inline void BeginStage() {
  AwaitEarlierKernels();
  LetNextKernelStart();
}

// Launches `blocks_per_chunk` blocks for each chunk and head, of the kernel for the source's type.
template <typename... Rest>
cudaError_t LaunchOver(void (*f16)(Source, Rest...), void (*bf16)(Source, Rest...),
                       int blocks_per_chunk, cudaStream_t stream, const Source& source,
                       std::type_identity_t<Rest>... rest) {
  const int64_t blocks = int64_t{source.chunk_count} * source.heads * blocks_per_chunk;
  return Launch(source.dtype == DType::kF16 ? f16 : bf16, blocks, kThreads, stream, source,
                rest...);
}

}  // namespace ringattn::kernels::sage
