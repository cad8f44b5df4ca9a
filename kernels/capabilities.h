// What each attention kernel supports: the one table behind dispatch, `status` and the docs.
// Free of CUDA, so that the coordinator can read it.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ringattn/types.h"

namespace ringattn::kernels {

inline constexpr int kMaxHeadSize = 256;

struct DeviceInfo {
  DeviceKind kind = DeviceKind::kCpu;
  int ordinal = 0;
  std::string name;
  std::string uuid;            // Equal for ranks that share a GPU. Empty on a CPU.
  int compute_capability = 0;  // 90 for an H100.
  int processors = 0;          // Multiprocessors, or CPU threads.
  int64_t shared_memory_per_block = 0;
  int64_t total_memory = 0;
  bool has_cudnn = false;  // Whether a cuDNN that the `cudnn` kernel can use was found.
};

struct KernelCapabilities {
  KernelKind kind;
  DeviceKind device;
  int min_compute_capability;
  int max_compute_capability;
  bool takes_f32;
  bool takes_8_bits;  // It reads the pages that a Quantizer writes.
  int alignment;      // Bytes that pointers, row strides and head sizes must be multiples of.
};

// In the order of dispatch. Every kernel but `cudnn` takes every mask, bias and head size.
std::span<const KernelCapabilities> KernelTable();
// kAuto stands for the first kernel.
const KernelCapabilities& CapabilitiesOf(KernelKind kind);

// Of two kernels, the one that dispatch tries later. kAuto comes before all.
KernelKind LaterKernel(KernelKind a, KernelKind b);

// The kernels that run on `device`, in the order of dispatch.
std::vector<KernelKind> KernelsFor(const DeviceInfo& device);

// The first kernel, from `first` on, that takes `dtype` on `device`.
absl::StatusOr<KernelKind> ChooseKernel(const DeviceInfo& device, DType dtype, KernelKind first);

// FAILED_PRECONDITION, with the GPU's name and the remedy, unless a build with machine code for the
// compute capabilities `built_for` can serve it.
absl::Status CheckGpuIsServed(const DeviceInfo& gpu, std::span<const int> built_for);

}  // namespace ringattn::kernels
