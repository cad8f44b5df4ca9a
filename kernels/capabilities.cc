#include "kernels/capabilities.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace ringattn::kernels {
namespace {

constexpr int kAnyLater = 1 << 30;

// clang-format off
constexpr KernelCapabilities kTable[] = {
    // kind                 device             compute capability  f32    8 bits  alignment
    {KernelKind::kHopper,   DeviceKind::kCuda, 90, 90,             false, true,   16},
    {KernelKind::kCudnn,    DeviceKind::kCuda, 80, kAnyLater,      false, false,  16},
    {KernelKind::kPortable, DeviceKind::kCuda, 80, kAnyLater,      false, false,  16},
    {KernelKind::kUnfused,  DeviceKind::kCuda, 70, kAnyLater,      true,  false,  1},
    {KernelKind::kCpu,      DeviceKind::kCpu,  0,  kAnyLater,      true,  false,  1},
};
// clang-format on

// The table from `kind`'s row on.
std::span<const KernelCapabilities> From(KernelKind kind) {
  if (kind == KernelKind::kAuto) return kTable;
  return {std::ranges::find(kTable, kind, &KernelCapabilities::kind), std::end(kTable)};
}

bool RunsOn(const KernelCapabilities& kernel, const DeviceInfo& device) {
  return kernel.device == device.kind && (kernel.kind != KernelKind::kCudnn || device.has_cudnn) &&
         device.compute_capability >= kernel.min_compute_capability &&
         device.compute_capability <= kernel.max_compute_capability;
}

}  // namespace

std::span<const KernelCapabilities> KernelTable() { return kTable; }

const KernelCapabilities& CapabilitiesOf(KernelKind kind) { return From(kind).front(); }

KernelKind LaterKernel(KernelKind a, KernelKind b) {
  return a == KernelKind::kAuto || From(b).size() < From(a).size() ? b : a;
}

std::vector<KernelKind> KernelsFor(const DeviceInfo& device) {
  std::vector<KernelKind> kinds;
  for (const KernelCapabilities& kernel : kTable) {
    if (RunsOn(kernel, device)) kinds.push_back(kernel.kind);
  }
  return kinds;
}

absl::StatusOr<KernelKind> ChooseKernel(const DeviceInfo& device, DType dtype, KernelKind first) {
  for (const KernelCapabilities& kernel : From(first)) {
    if (RunsOn(kernel, device) && (kernel.takes_f32 || dtype != DType::kF32)) return kernel.kind;
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("kernel is %s, but no kernel from there on takes %s on %s",
                      std::string(Name(first)), std::string(Name(dtype)), device.name));
}

absl::Status CheckGpuIsServed(const DeviceInfo& gpu, std::span<const int> built_for) {
  const int capability = gpu.compute_capability;
  // Machine code also runs on later minor versions of its own generation.
  const bool has_code = std::any_of(built_for.begin(), built_for.end(), [&](int built) {
    return built / 10 == capability / 10 && built <= capability;
  });
  const bool has_kernel = !KernelsFor(gpu).empty();
  if (has_code && has_kernel) return absl::OkStatus();
  const std::string remedy =
      has_kernel ? absl::StrFormat(
                       "this build has no code for it. Build again with "
                       "-DCMAKE_CUDA_ARCHITECTURES=%d, or for pip CUDAARCHS=%d%s",
                       capability, capability, capability < 75 ? ", and a CUDA 12 toolkit" : "")
                 : "no kernel runs on it. Use another GPU";
  return absl::FailedPreconditionError(
      absl::StrFormat("GPU %d (%s) has compute capability %d.%d, and %s, or use --device cpu",
                      gpu.ordinal, gpu.name, capability / 10, capability % 10, remedy));
}

}  // namespace ringattn::kernels
