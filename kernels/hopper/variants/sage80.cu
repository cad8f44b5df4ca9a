#include "kernels/hopper/kernel.cuh"

namespace ringattn::kernels::hopper {

struct Sage80 {
  static constexpr TileShape kShape{.head_size = 96,
                                    .v_head_size = 80,
                                    .consumers = 3,
                                    .keys = kPageKeys,
                                    .stages = 4,
                                    .q_in_registers = true,
                                    .stages_state = true,
                                    .quantized = true};
};

Variant SageVariant80() { return Instantiate<Sage80>(); }

}  // namespace ringattn::kernels::hopper
