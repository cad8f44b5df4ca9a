#include "kernels/hopper/kernel.cuh"

namespace ringattn::kernels::hopper {

struct Sage72 {
  static constexpr TileShape kShape{.head_size = 96,
                                    .v_head_size = 72,
                                    .consumers = 3,
                                    .keys = kPageKeys,
                                    .stages = 4,
                                    .q_in_registers = true,
                                    .stages_state = true,
                                    .quantized = true};
};

Variant SageVariant72() { return Instantiate<Sage72>(); }

}  // namespace ringattn::kernels::hopper
