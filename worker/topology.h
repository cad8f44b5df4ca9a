// A rank's hardware and links, and the warnings that follow from a description of them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "ringattn/spec.h"

namespace ringattn::worker {

struct PeerLink {
  bool same_host = false;
  TransportKind transport = TransportKind::kAuto;
};

// What NCCL will find on this host.
struct Fabric {
  bool peer_copies_disabled = false;
  bool rdma_disabled = false;
  bool has_rdma_device = false;
  bool can_lock_memory = false;
  bool peer_copies_lost = false;
  bool lacks_cumem_host = false;  // NCCL cannot allocate host memory through CUDA's cuMem calls.
  bool pxn_disabled = false;
};

Fabric DescribeFabric();

// NCCL's variables with the values that a worker gives them, unless its environment has them. Pure.
std::vector<std::pair<std::string, std::string>> NcclDefaults(const Fabric& fabric);

// As nvidia-smi prints it. Empty for a CPU.
std::string GpuUuid(const kernels::DeviceInfo& device);

// Each warning completes a sentence that begins "On rank 3, ", and gives the remedy. Both are pure.
std::vector<std::string> DeviceWarnings(const kernels::DeviceInfo& device, int sharers);
std::vector<std::string> LinkWarnings(TransportKind asked, const Fabric& fabric,
                                      std::span<const PeerLink> peers);

// A warning if `cudnn` is this device's first kernel, and cannot run even plain attention.
std::optional<std::string> CudnnWarning(kernels::Device& device);

// Of the `unspent` bytes of a GPU's budget, those that it lacks when its driver has `free` left.
int64_t Shortfall(int64_t unspent, int64_t free);

// The same for this device now, and 0 on a CPU. NCCL's buffers lie outside the budget, and their
// size is known only once it has connected.
absl::StatusOr<int64_t> MeasureShortfall(kernels::Device& device);

}  // namespace ringattn::worker
