#include "kernels/hopper/kernel.cuh"

namespace ringattn::kernels::hopper {

struct Size32 {
  static constexpr TileShape kShape{.head_size = 32,
                                    .v_head_size = 32,
                                    .consumers = 3,
                                    .keys = 128,
                                    .stages = 3,
                                    .q_in_registers = false,
                                    .stages_state = true,
                                    .passes_over = true};
};

Variant Variant32() { return Instantiate<Size32>(); }

}  // namespace ringattn::kernels::hopper
