#include "kernels/hopper/kernel.cuh"

namespace ringattn::kernels::hopper {

struct Short64 {
  static constexpr TileShape kShape{.head_size = 64,
                                    .v_head_size = 64,
                                    .consumers = 2,
                                    .keys = 128,
                                    .stages = 4,
                                    .q_in_registers = true,
                                    .stages_state = true};
};

Variant ShortVariant64() { return Instantiate<Short64>(); }

}  // namespace ringattn::kernels::hopper
