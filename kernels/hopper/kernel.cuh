// The `hopper` kernel: one persistent block a multiprocessor, of consumers and the warps that feed
// them.
#pragma once

#include "kernels/hopper/dispatcher.cuh"
#include "kernels/hopper/exact_loop.cuh"
#include "kernels/hopper/mover.cuh"
#include "kernels/hopper/producer.cuh"
#include "kernels/hopper/sage_loop.cuh"

namespace ringattn::kernels::hopper {

// `Size` holds the shape, since nvcc cannot pass a struct as a kernel's template argument. `T` is
// the type of Q and K, as the kernel reads them.
template <typename T, typename Size, bool kAdjusted>
__global__ void __launch_bounds__((Size::kShape.consumers + 1) * kWarpgroup, 1)
    Attention(const __grid_constant__ Arguments arguments) {
  constexpr TileShape kShape = Size::kShape;
  static_assert(kShape.consumers == 2 || kShape.consumers == 3, "the register split below");
  static_assert(!kShape.sparse || kShape.rows() == kSparseTile);
  static_assert(sizeof(Shared<kShape>) <= 227 * 1024);
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared<kShape>*>(memory);

  const int warp = Uniform(static_cast<int>(threadIdx.x / 32));
  if (warp == 0) shared.InitBarriers();
  if (warp == 1 && Lane() == 0) {
    PrefetchMap(arguments.q);
    PrefetchMap(arguments.k);
    PrefetchMap(arguments.v);
    if (kShape.stages_output() && arguments.step.out_dtype != DType::kF32)
      PrefetchMap(arguments.out);
  }
  Cluster::Sync();

  if (warp < 4) {
    ShrinkRegistersTo<kShape.consumers == 2 ? 40 : 32>();
    if (warp == 0) Producer<kShape>(arguments, shared).Run();
    if (warp == 1) Dispatcher<kShape>(arguments, shared).Run();
    if constexpr (kShape.stages_state) {
      if (warp == 2) Mover<kShape>(arguments, shared).Run();
    }
  } else {
    GrowRegistersTo<kShape.consumers == 2 ? 232 : 160>();
    AwaitEarlierKernels();
    using Loop = std::conditional_t<kShape.quantized, SageLoop<kShape, kAdjusted>,
                                    ExactLoop<T, kShape, kAdjusted>>;
    Loop(arguments.step, shared, warp / 4 - 1).Run();
  }
  // A block must outlive the other's arrivals on its barriers.
  __syncwarp();
  Cluster::Sync();
}

template <typename Size>
Variant Instantiate() {
  const auto address = [](auto* kernel) { return reinterpret_cast<const void*>(kernel); };
  using F16 = std::conditional_t<Size::kShape.quantized, int8_t, __half>;
  using BF16 = std::conditional_t<Size::kShape.quantized, int8_t, __nv_bfloat16>;
  return {Size::kShape,
          sizeof(Shared<Size::kShape>),
          {{address(Attention<F16, Size, false>), address(Attention<F16, Size, true>)},
           {address(Attention<BF16, Size, false>), address(Attention<BF16, Size, true>)}}};
}

}  // namespace ringattn::kernels::hopper
