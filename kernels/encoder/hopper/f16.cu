#include "kernels/encoder/hopper/kernel.cuh"

namespace ringattn::kernels::encoder_cuda {

std::vector<ProductVariant> F16Products() { return AllProducts<__half>(); }

}  // namespace ringattn::kernels::encoder_cuda
