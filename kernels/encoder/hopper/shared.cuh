// What the warps of a product's block share: its memory, and its walk over the tiles.
#pragma once

#include "kernels/encoder/hopper/instructions.cuh"
#include "kernels/encoder/hopper/variant.h"

namespace ringattn::kernels::encoder_cuda {

template <ProductTile kTile>
__device__ bool IsPaired() {
  return kTile.may_pair() && Cluster::Size() == 2;
}

// FP8's sums still lack the weights' scales, so they need bf16's range.
template <typename T, bool kFp8>
using SumType = std::conditional_t<kFp8, __nv_bfloat16, T>;

template <ProductTile kTile>
struct ProductMemory {
  // A product always reads 64 rows of `in`. What lies past a lower tile's only makes unused sums.
  struct alignas(1024) Stage {
    std::byte in[kTile.panels][kTile.rows][kPanelBytes];
    std::byte weight[kTile.panels][kTile.columns][kPanelBytes];
  };
  static_assert(kTile.rows % 16 == 0 && kTile.rows + kTile.panels * kTile.columns >= 64);

  Stage stages[kTile.stages];
  uint4 sums[kTile.rows][kTile.columns / 8 + 1];  // In 16 bits. The padding spreads the banks.
  Barrier loaded[kTile.stages];
  Barrier used[kTile.stages];
  Barrier summed;
  Barrier finished;

  __device__ void InitBarriers() {
    constexpr int kMultiplierWarps = 4 * kTile.multipliers();
    for (int stage = 0; stage < kTile.stages; ++stage) {
      loaded[stage].Init(1);
      used[stage].Init(IsPaired<kTile>() ? 2 * kMultiplierWarps : kMultiplierWarps);
    }
    summed.Init(kMultiplierWarps);
    finished.Init(kTile.finishers);
    Barrier::PublishInits();
  }
};

// A place in the ring of stages.
template <int kStages>
struct StageCursor {
  int index = 0;
  uint32_t parity = 0;

  __device__ void Advance() {
    if (++index < kStages) return;
    index = 0;
    parity ^= 1;
  }
};

// Calls visit(first row, column tile) for each of this block's tiles. They go down a band of rows
// and then across, so that the tiles in flight share their operands in the cache.
template <ProductTile kTile, typename Visit>
__device__ void ForEachTile(const ProductArguments& arguments, Visit visit) {
  const unsigned paired = IsPaired<kTile>() ? 1 : 0;
  const unsigned band = 16 >> paired;
  const unsigned band_tiles = band * arguments.column_tiles;
  const unsigned tiles = arguments.row_tiles * arguments.column_tiles;
  for (unsigned tile = blockIdx.x >> paired; tile < tiles; tile += gridDim.x >> paired) {
    const unsigned top = tile / band_tiles * band;
    const unsigned height = min(band, arguments.row_tiles - top);
    const unsigned within = tile % band_tiles;
    const unsigned row_tile = ((top + within % height) << paired) + (blockIdx.x & paired);
    visit(row_tile * kTile.rows, within / height);
  }
}

}  // namespace ringattn::kernels::encoder_cuda
