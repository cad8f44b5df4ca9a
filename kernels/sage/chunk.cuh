// A block's work: one head of one chunk of rows, all of which it holds in registers.
#pragma once

#include "kernels/sage/channels.cuh"
#include "kernels/sage/launch.cuh"

namespace ringattn::kernels::sage {

inline constexpr int kWarps = kThreads / 32;

// As in the tensor cores' layout, a warp is eight quads, and a quad shares 32 channels of a row.
inline constexpr int kQuadChannels = 4 * kChannels;
__device__ inline int Warp() { return static_cast<int>(threadIdx.x / 32); }
__device__ inline int Quad() { return static_cast<int>(threadIdx.x % 32 / 4); }
__device__ inline int InQuad() { return static_cast<int>(threadIdx.x % 4); }

struct Chunk {
  // Heads count fastest, so that neighbouring blocks read neighbouring memory.
  __device__ Chunk(const Source& source, unsigned index)
      : range(source.chunks[index / source.heads]), head(static_cast<int>(index % source.heads)) {}

  template <typename T>
  __device__ HeadRows<T> RowsOf(const Source& source) const {
    return {source, head, range.row, range.length};
  }

  __device__ const Centres& CentresOf(const Arguments& arguments, int kv_head) const {
    return arguments.centres[int64_t{range.sequence} * arguments.k.heads + kv_head];
  }

  // For keys and values. The rest of a last page is filled with zeros.
  __device__ bool HasPage(int row) const { return row / kPageKeys * kPageKeys < range.length; }
  __device__ std::byte* PageOf(const Arguments& arguments, int row) const {
    const int64_t index = (range.paged_row + row) / kPageKeys;
    return arguments.pages + (index * arguments.k.heads + head) * arguments.format.bytes();
  }

  const TokenRun range;
  const int head;
};

}  // namespace ringattn::kernels::sage
