#include "kernels/hopper/kernel.cuh"

namespace ringattn::kernels::hopper {

struct Sage128 {
  static constexpr TileShape kShape{.head_size = 128,
                                    .v_head_size = 128,
                                    .consumers = 3,
                                    .keys = kPageKeys,
                                    .stages = 3,
                                    .q_in_registers = false,
                                    .stages_state = true,
                                    .quantized = true};
};

Variant SageVariant128() { return Instantiate<Sage128>(); }

}  // namespace ringattn::kernels::hopper
