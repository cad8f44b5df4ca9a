// Hopper's product: a persistent block of one warp that loads, one or two warpgroups that multiply,
// and some warps that finish. Each value is summed along the whole depth in order, whatever the
// tile. So all variants give the same bits, and a row's bits owe nothing to the other rows.
#pragma once

#include "kernels/encoder/hopper/finisher.cuh"

namespace ringattn::kernels::encoder_cuda {

// Each block of a pair loads half of the weights.
template <ProductTile kTile>
__device__ void LoadTiles(const ProductArguments& arguments, ProductMemory<kTile>& memory) {
  static_assert(!kTile.may_pair() || kTile.panels == 1);
  const bool gated = arguments.linear.gated();
  const int columns = gated ? kTile.columns / 2 : kTile.columns;
  const int half = Cluster::Rank();
  const int skip = half * kTile.columns / 2;
  StageCursor<kTile.stages> cursor;
  ForEachTile<kTile>(arguments, [&](int row, int column_tile) {
    const int column = column_tile * columns;
    for (int panel = 0; panel < arguments.panels; panel += kTile.panels, cursor.Advance()) {
      auto& stage = memory.stages[cursor.index];
      Barrier& loaded = memory.loaded[cursor.index];
      memory.used[cursor.index].Wait(cursor.parity ^ 1);
      if (hopper::Lane() == 0) {
        loaded.ArriveAndExpect(kTile.stage_bytes());
        LoadPanels(stage.in, arguments.in, row, panel, loaded);
        if (IsPaired<kTile>()) {
          LoadPanelForPair(stage.weight[0][skip], arguments.weight, gated ? column : column + skip,
                           gated ? half : 0, panel, loaded);
        } else {
          LoadPanels(stage.weight, arguments.weight, column, panel, loaded);
        }
      }
      __syncwarp();
    }
  });
}

// A thread has sums in two rows, 8 apart. In FP8 they count in units of each row's current scale.
template <typename T, bool kFp8, ProductTile kTile>
class Multiplier {
 public:
  __device__ Multiplier(const ProductArguments& arguments, ProductMemory<kTile>& memory, int warp)
      : arguments_(arguments), memory_(memory), warp_(warp) {}

  __device__ void Run() {
    if constexpr (kFp8) {
      if (arguments_.linear.in_blocks) {
        const Turn turn(warp_ / 4);
        return ForEach([&](int row, Sums& sums) { SumBlocks(row, sums, turn); });
      }
    }
    ForEach([&](int row, Sums& sums) { Sum(row, sums); });
  }

 private:
  using Sums = float[kTile.columns / 2];

  using Turn = hopper::Turn<2>;

  // One instruction's operands must fit the registers that a thread starts with.
  static constexpr int kWidest = kTile.trades_registers() ? 128 : kTile.columns;

  template <typename Add>
  __device__ void ForEach(Add add_up) {
    uint32_t parity = 1;
    ForEachTile<kTile>(arguments_, [&](int row, int /*column_tile*/) {
      Sums sums;
      add_up(row, sums);
      memory_.finished.Wait(parity);
      parity ^= 1;
      HandOver(sums);
    });
  }

  // A stage is released while the next one's products run.
  __device__ void Sum(int row, Sums& sums) {
    [[maybe_unused]] const float2 scales = kFp8 ? ScalesOf(row, 0) : float2{};
    int previous = 0;
#pragma unroll 1
    for (int panel = 0; panel < arguments_.panels; panel += kTile.panels, cursor_.Advance()) {
      Issue(sums, panel > 0);
      hopper::AwaitProducts<1>(sums);
      if (panel > 0) Release(previous);
      previous = cursor_.index;
    }
    hopper::AwaitProducts<0>(sums);
    Release(previous);
    if constexpr (kFp8) Scale(sums, scales);
  }

  // Each panel has its own scales, which are fetched two panels ahead. Warpgroups take turns, so
  // that one converts its sums to the next scale while the other multiplies.
  __device__ void SumBlocks(int row, Sums& sums, const Turn& turn) {
    static_assert(kTile.panels == 1 && kPanelBytes == kFp8Block);
    const auto scales_of = [&](int panel) {
      return panel < arguments_.panels ? ScalesOf(row, panel) : float2{1, 1};
    };
    float2 scales = scales_of(0);
    float2 next = scales_of(1);
#pragma unroll 1
    for (int panel = 0; panel < arguments_.panels; ++panel, cursor_.Advance()) {
      if (kTile.multipliers() == 2) turn.Take();
      Issue(sums, panel > 0);
      if (kTile.multipliers() == 2) turn.Pass();
      const float2 ratios = {__fdividef(scales.x, next.x), __fdividef(scales.y, next.y)};
      scales = next;
      next = scales_of(panel + 2);
      hopper::AwaitProducts<0>(sums);
      Release(cursor_.index);
      Scale(sums, ratios);
    }
  }

  __device__ void Issue(Sums& sums, bool add) {
    const auto& stage = memory_.stages[cursor_.index];
    const uint64_t in = PanelDescriptor(stage.in[0][warp_ / 4 * 64]);
    const uint64_t weight = PanelDescriptor(stage.weight);
    memory_.loaded[cursor_.index].Wait(cursor_.parity);
    hopper::Pin(sums);
    hopper::BeginProducts();
#pragma unroll
    for (int step = 0; step < 4 * kTile.panels; ++step) {
      const auto offset = [step](int rows) { return step / 4 * rows * 8 + step % 4 * 2; };
#pragma unroll
      for (int column = 0; column < kTile.columns; column += kWidest) {
        MultiplyAdd<std::conditional_t<kFp8, E4m3, T>>(
            reinterpret_cast<float(&)[kWidest / 2]>(sums[column / 2]), in + offset(kTile.rows),
            weight + offset(kTile.columns) + column * 8, add || step > 0);
      }
    }
    hopper::CommitProducts();
  }

  __device__ void Release(int stage) {
    if (IsPaired<kTile>()) {
      if (hopper::Lane() < 2) memory_.used[stage].ArriveIn(hopper::Lane());
    } else if (hopper::Lane() == 0) {
      memory_.used[stage].Arrive();
    }
  }

  __device__ float2 ScalesOf(int first_row, int block) const {
    const int rows = static_cast<int>(arguments_.linear.rows);
    const float* scales = arguments_.linear.in_scales + int64_t{block} * rows;
    const int row = first_row + 16 * warp_ + hopper::Lane() / 4;
    return {scales[min(row, rows - 1)], scales[min(row + 8, rows - 1)]};
  }

  __device__ static void Scale(Sums& sums, float2 by) {
#pragma unroll
    for (int i = 0; i < kTile.columns / 2; ++i) sums[i] *= i % 4 < 2 ? by.x : by.y;
  }

  __device__ void HandOver(const Sums& sums) {
    if (16 * warp_ < kTile.rows) {
      const uint4* to = &memory_.sums[16 * warp_ + hopper::Lane() % 16][hopper::Lane() / 16];
#pragma unroll
      for (int column = 0; column < kTile.columns; column += 16) {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          pairs[i] =
              NarrowPair<SumType<T, kFp8>>(sums[column / 2 + 2 * i], sums[column / 2 + 2 * i + 1]);
        }
        hopper::StoreMatrices(SharedAddress(to + column / 8), pairs);
      }
    }
    __syncwarp();
    if (hopper::Lane() == 0) memory_.summed.Arrive();
  }

  const ProductArguments& arguments_;
  ProductMemory<kTile>& memory_;
  const int warp_;
  StageCursor<kTile.stages> cursor_;
};

// Few rows leave a product waiting for its weights, which no earlier kernel writes.
template <ProductTile kTile>
__device__ void WarmWeights(const ProductArguments& arguments, int thread) {
  constexpr int kPiece = 4096;
  const auto* weight = static_cast<const std::byte*>(arguments.linear.weight);
  for (int at = (thread * gridDim.x + blockIdx.x) * kPiece; at < arguments.warm_bytes;
       at += 32 * kTile.finishers * gridDim.x * kPiece) {
    hopper::PrefetchToL2(weight + at, min(kPiece, arguments.warm_bytes - at));
  }
}

// `Size` holds the tile, since nvcc cannot pass a struct as a kernel's template argument.
template <int... kSizes>
struct TileSize {
  static constexpr ProductTile kTile = {kSizes...};
  static constexpr int kThreads = kTile.threads();
};

template <typename T, bool kFp8, typename Size>
__global__ void __launch_bounds__(Size::kThreads, 1)
    Product(const __grid_constant__ ProductArguments arguments) {
  constexpr ProductTile kTile = Size::kTile;
  static_assert(!kTile.trades_registers() || kTile.multipliers() == 2);
  static_assert(sizeof(ProductMemory<kTile>) <= 227 * 1024);
  extern __shared__ __align__(1024) unsigned char shared[];
  auto& memory = *reinterpret_cast<ProductMemory<kTile>*>(shared);

  const int warp = hopper::Uniform(static_cast<int>(threadIdx.x / 32));
  const int finisher = static_cast<int>(threadIdx.x) - 32;
  if (threadIdx.x == 0) {
    hopper::PrefetchMap(arguments.in);
    hopper::PrefetchMap(arguments.weight);
    memory.InitBarriers();
  }
  IsPaired<kTile>() ? Cluster::Sync() : __syncthreads();

  if (warp <= kTile.finishers) {
    if (kTile.trades_registers()) hopper::ShrinkRegistersTo<96>();
    if (warp > 0) WarmWeights<kTile>(arguments, finisher);
    AwaitEarlierKernels();
    LetNextKernelStart();
    if (warp == 0) {
      LoadTiles<kTile>(arguments, memory);
    } else {
      Finisher<T, kFp8, kTile>(arguments, memory, finisher).Run();
    }
  } else {
    if (kTile.trades_registers()) hopper::GrowRegistersTo<160>();
    AwaitEarlierKernels();
    LetNextKernelStart();
    Multiplier<T, kFp8, kTile>(arguments, memory, warp - kTile.finishers - 1).Run();
  }
  // A block must outlive the other's arrivals on its barriers.
  if (IsPaired<kTile>()) Cluster::Sync();
}

template <typename T, bool kFp8, int... kSizes>
ProductVariant Instantiate() {
  using Size = TileSize<kSizes...>;
  return {Size::kTile, kFp8, sizeof(ProductMemory<Size::kTile>),
          reinterpret_cast<const void*>(Product<T, kFp8, Size>)};
}

template <typename T>
std::vector<ProductVariant> AllProducts() {
  // Rows, columns, panels, stages and finishers.
  return {Instantiate<T, false, 128, 256, 1, 3, 3>(), Instantiate<T, false, 128, 256, 1, 3, 7>(),
          Instantiate<T, false, 128, 192, 1, 4, 7>(), Instantiate<T, false, 128, 128, 1, 5, 7>(),
          Instantiate<T, false, 128, 96, 1, 7, 7>(),  Instantiate<T, false, 64, 128, 1, 8, 7>(),
          Instantiate<T, false, 64, 96, 2, 5, 7>(),   Instantiate<T, false, 64, 64, 2, 6, 7>(),
          Instantiate<T, false, 64, 32, 4, 4, 7>(),   Instantiate<T, false, 32, 128, 2, 5, 7>(),
          Instantiate<T, false, 32, 32, 4, 6, 7>(),   Instantiate<T, true, 128, 256, 1, 3, 3>(),
          Instantiate<T, true, 128, 256, 1, 3, 7>(),  Instantiate<T, true, 128, 128, 1, 5, 7>(),
          Instantiate<T, true, 64, 128, 1, 8, 7>(),   Instantiate<T, true, 64, 32, 1, 16, 7>()};
}

}  // namespace ringattn::kernels::encoder_cuda
