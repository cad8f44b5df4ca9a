#include "kernels/hopper/variants/sage.cuh"

namespace ringattn::kernels::hopper {

Variant SageVariant80() { return Instantiate<Sage<80>>(); }

}  // namespace ringattn::kernels::hopper
