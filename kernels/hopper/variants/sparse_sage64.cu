#include "kernels/hopper/variants/sparse.cuh"

namespace ringattn::kernels::hopper {

Variant SparseSageVariant64() { return Instantiate<Sparse<64, 64, true>>(); }

}  // namespace ringattn::kernels::hopper
