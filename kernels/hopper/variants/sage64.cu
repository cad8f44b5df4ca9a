#include "kernels/hopper/variants/sage.cuh"

namespace ringattn::kernels::hopper {

Variant SageVariant64() { return Instantiate<Sage<64>>(); }

}  // namespace ringattn::kernels::hopper
