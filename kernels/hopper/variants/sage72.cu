#include "kernels/hopper/variants/sage.cuh"

namespace ringattn::kernels::hopper {

Variant SageVariant72() { return Instantiate<Sage<72>>(); }

}  // namespace ringattn::kernels::hopper
