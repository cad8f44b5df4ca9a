#include "kernels/embedded_ptx.h"

#include <algorithm>

#ifndef RINGATTN_PTX
#define RINGATTN_PTX
#endif

namespace ringattn::kernels {

std::vector<int> EmbeddedPtx() { return {RINGATTN_PTX}; }

std::vector<int> WithCompiledPtx(const DeviceInfo& gpu, std::span<const int> machine_code,
                                 std::span<const int> ptx) {
  // In PTX for an older GPU than a kernel needs, that kernel's body is empty. So the PTX must suit
  // each kernel that dispatch may choose. The hopper kernel always has machine code of its own.
  int oldest = 1;
  for (const KernelKind kind : KernelsFor(gpu)) {
    if (kind == KernelKind::kHopper) continue;
    oldest = std::max(oldest, CapabilitiesOf(kind).min_compute_capability);
  }
  const auto serves = [&](int built) { return built >= oldest && built <= gpu.compute_capability; };
  std::vector<int> code(machine_code.begin(), machine_code.end());
  if (std::ranges::any_of(ptx, serves)) code.push_back(gpu.compute_capability);
  return code;
}

}  // namespace ringattn::kernels
