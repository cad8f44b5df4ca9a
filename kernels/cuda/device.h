// One GPU, as a device.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <optional>

#include "kernels/device.h"

namespace ringattn::kernels::cuda {

absl::StatusOr<std::unique_ptr<Device>> Open(const DeviceOptions& options);
int CountGpus();

// Makes a caller's `stream` the main queue of `device`, or with none, its own again. Allocating and
// freeing stay in order on its own.
void SetMainQueue(Device& device, std::optional<cudaStream_t> stream);

// How often Device::LaunchTogether has launched a graph.
int64_t CountGraphLaunches(const Device& device);

// Waits for the queue, and gives the memory that has been freed back to the driver.
absl::Status ReleaseSpareMemory(Device& device);

}  // namespace ringattn::kernels::cuda
