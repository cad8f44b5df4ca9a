#include "kernels/hopper/variants/sparse.cuh"

namespace ringattn::kernels::hopper {

Variant SparseVariant128() { return Instantiate<Sparse<128>>(); }

}  // namespace ringattn::kernels::hopper
