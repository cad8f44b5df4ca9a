#include "kernels/hopper/variants/sparse.cuh"

namespace ringattn::kernels::hopper {

Variant SparseSageVariant128() { return Instantiate<Sparse<128, 128, true>>(); }

}  // namespace ringattn::kernels::hopper
