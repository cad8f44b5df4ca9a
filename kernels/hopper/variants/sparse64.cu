#include "kernels/hopper/variants/sparse.cuh"

namespace ringattn::kernels::hopper {

Variant SparseVariant64() { return Instantiate<Sparse<64>>(); }

}  // namespace ringattn::kernels::hopper
