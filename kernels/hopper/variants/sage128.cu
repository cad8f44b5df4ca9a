#include "kernels/hopper/variants/sage.cuh"

namespace ringattn::kernels::hopper {

Variant SageVariant128() { return Instantiate<Sage<128>>(); }

}  // namespace ringattn::kernels::hopper
