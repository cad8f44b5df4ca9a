#undef NDEBUG
#include <cassert>

#include "kernels/cuda/pass_end.h"

namespace ringattn::kernels::cuda {
namespace {

__global__ void PassEnd(PassSignals* signals) {
  const volatile uint32_t& failed = signals->failed;
  assert(failed == 0 && "ringattn lost a rank in the middle of an attention");
  atomicAdd(&signals->completed, 1);
}

}  // namespace

cudaError_t LaunchPassEnd(PassSignals* signals, cudaStream_t stream) {
  PassEnd<<<1, 1, 0, stream>>>(signals);
  return cudaGetLastError();
}

}  // namespace ringattn::kernels::cuda
