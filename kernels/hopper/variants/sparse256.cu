#include "kernels/hopper/variants/sparse.cuh"

namespace ringattn::kernels::hopper {

Variant SparseVariant256() { return Instantiate<Sparse<256>>(); }

}  // namespace ringattn::kernels::hopper
