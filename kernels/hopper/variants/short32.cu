#include "kernels/hopper/kernel.cuh"

namespace ringattn::kernels::hopper {

struct Short32 {
  static constexpr TileShape kShape{.head_size = 32,
                                    .v_head_size = 32,
                                    .consumers = 2,
                                    .keys = 128,
                                    .stages = 4,
                                    .q_in_registers = true,
                                    .stages_state = true};
};

Variant ShortVariant32() { return Instantiate<Short32>(); }

}  // namespace ringattn::kernels::hopper
