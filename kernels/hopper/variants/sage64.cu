#include "kernels/hopper/kernel.cuh"

namespace ringattn::kernels::hopper {

struct Sage64 {
  static constexpr TileShape kShape{.head_size = 64,
                                    .v_head_size = 64,
                                    .consumers = 3,
                                    .keys = kPageKeys,
                                    .stages = 4,
                                    .q_in_registers = true,
                                    .stages_state = true,
                                    .quantized = true};
};

Variant SageVariant64() { return Instantiate<Sage64>(); }

}  // namespace ringattn::kernels::hopper
