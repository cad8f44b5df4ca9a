#include "kernels/cpu/parallel.h"

#include <cblas.h>

#include <atomic>
#include <mutex>

namespace ringattn::kernels::cpu {

void ParallelFor(int threads, int64_t count, absl::FunctionRef<void(int64_t, int)> body) {
  static std::once_flag once;
  std::call_once(once, openblas_set_num_threads, 1);

  if (threads <= 1 || count <= 1) {  // Even a team of one makes a system call.
    for (int64_t index = 0; index < count; ++index) body(index, 0);
    return;
  }
  std::atomic<int64_t> next_index = 0;
  std::atomic<int> next_thread = 0;
#pragma omp parallel num_threads(threads)
  {
    const int thread = next_thread++;
    for (int64_t index = next_index++; index < count; index = next_index++) body(index, thread);
  }
}

}  // namespace ringattn::kernels::cpu
