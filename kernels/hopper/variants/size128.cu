#include "kernels/hopper/kernel.cuh"

namespace ringattn::kernels::hopper {

struct Size128 {
  static constexpr TileShape kShape{.head_size = 128,
                                    .v_head_size = 128,
                                    .consumers = 2,
                                    .keys = 128,
                                    .stages = 2,
                                    .q_in_registers = true,
                                    .stages_state = true,
                                    .weighs_late = true};
};

Variant Variant128() { return Instantiate<Size128>(); }

}  // namespace ringattn::kernels::hopper
