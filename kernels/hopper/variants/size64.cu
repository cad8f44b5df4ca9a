#include "kernels/hopper/kernel.cuh"

namespace ringattn::kernels::hopper {

struct Size64 {
  static constexpr TileShape kShape{.head_size = 64,
                                    .v_head_size = 64,
                                    .consumers = 3,
                                    .keys = 128,
                                    .stages = 3,
                                    .q_in_registers = false,
                                    .stages_state = true,
                                    .weighs_late = true,
                                    .passes_over = true};
};

Variant Variant64() { return Instantiate<Size64>(); }

}  // namespace ringattn::kernels::hopper
