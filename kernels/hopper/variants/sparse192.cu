#include "kernels/hopper/variants/sparse.cuh"

namespace ringattn::kernels::hopper {

Variant SparseVariant192() { return Instantiate<Sparse<192, 128>>(); }

}  // namespace ringattn::kernels::hopper
