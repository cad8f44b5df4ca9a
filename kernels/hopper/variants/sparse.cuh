#pragma once

#include "kernels/hopper/kernel.cuh"

namespace ringattn::kernels::hopper {

// Under a block mask a tile is one block high, which takes two consumers. Sizes above 128 have no
// room for Q in registers or for a staged state, and the largest none for a whole span of keys.
template <int kSize, int kVSize = kSize, bool kQuantized = false>
struct Sparse {
  static constexpr TileShape kShape{
      .head_size = kQuantized ? PageFormat(kSize, kVSize).k_size : kSize,
      .v_head_size = kVSize,
      .consumers = 2,
      .keys = kVSize > 128 ? kSparseTile / 2 : kSparseTile,
      .stages = kQuantized || kSize == 64 ? 4 : 2,
      .q_in_registers = kSize <= 128,
      .stages_state = kSize <= 128,
      .quantized = kQuantized,
      .sparse = true};
};

}  // namespace ringattn::kernels::hopper
