#include "kernels/encoder/hopper/kernel.cuh"

namespace ringattn::kernels::encoder_cuda {

std::vector<ProductVariant> Bf16Products() { return AllProducts<__nv_bfloat16>(); }

}  // namespace ringattn::kernels::encoder_cuda
