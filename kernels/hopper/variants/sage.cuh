#pragma once

#include "kernels/hopper/kernel.cuh"

namespace ringattn::kernels::hopper {

// The largest size has room for one stage less, and no registers for Q.
template <int kSize>
struct Sage {
  static constexpr TileShape kShape{.head_size = PageFormat(kSize, kSize).k_size,
                                    .v_head_size = kSize,
                                    .consumers = 3,
                                    .keys = kPageKeys,
                                    .stages = kSize < kLargestQuantizedHead ? 4 : 3,
                                    .q_in_registers = kSize < kLargestQuantizedHead,
                                    .stages_state = true,
                                    .quantized = true};
};

}  // namespace ringattn::kernels::hopper
