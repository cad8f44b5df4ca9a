#include "kernels/hopper/variants/sparse.cuh"

namespace ringattn::kernels::hopper {

Variant SparseVariant96() { return Instantiate<Sparse<96>>(); }

}  // namespace ringattn::kernels::hopper
