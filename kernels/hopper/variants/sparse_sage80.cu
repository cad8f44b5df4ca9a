#include "kernels/hopper/variants/sparse.cuh"

namespace ringattn::kernels::hopper {

Variant SparseSageVariant80() { return Instantiate<Sparse<80, 80, true>>(); }

}  // namespace ringattn::kernels::hopper
