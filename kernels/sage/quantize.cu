// Quantises Q, K and V in one launch, which reads each value once.
#include <array>

#include "kernels/sage/int8.cuh"
#include "kernels/sage/values.cuh"

namespace ringattn::kernels::sage {
namespace {

// Q comes first, since most of its work can be done before the centres are known.
template <typename T, int kParts>
__global__ void __launch_bounds__(kThreads, 2) Quantize(Arguments arguments) {
  LetNextKernelStart();
  const auto k_start = static_cast<unsigned>(arguments.q.head_chunks());
  const auto v_start = k_start + static_cast<unsigned>(arguments.k.head_chunks());
  if (blockIdx.x < k_start) {
    QuantizeQ<T, kParts>(arguments, Chunk(arguments.q, blockIdx.x));
  } else if (blockIdx.x < v_start) {
    QuantizeK<T, kParts>(arguments, Chunk(arguments.k, blockIdx.x - k_start));
  } else {
    QuantizeV<T>(arguments, Chunk(arguments.v, blockIdx.x - v_start));
  }
}

template <int kParts>
cudaError_t LaunchWith(const Arguments& arguments, cudaStream_t stream) {
  const int64_t blocks = arguments.q.head_chunks() + 2 * arguments.k.head_chunks();
  return Launch(Quantize<__half, kParts>, Quantize<__nv_bfloat16, kParts>, blocks, kThreads, stream,
                arguments);
}

}  // namespace

cudaError_t LaunchQuantize(const Arguments& arguments, cudaStream_t stream) {
  constexpr std::array kLaunches = {LaunchWith<1>, LaunchWith<2>, LaunchWith<3>, LaunchWith<4>};
  static_assert(kLaunches.size() * kQuadChannels == kLargestQuantizedHead);
  return kLaunches[arguments.format.k_size / kQuadChannels - 1](arguments, stream);
}

}  // namespace ringattn::kernels::sage
