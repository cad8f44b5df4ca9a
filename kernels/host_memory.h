// Host memory that a GPU reads and writes at the speed of its bus. For the device's thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/device.h"

namespace ringattn::kernels {

// Slow, so do it once. It does nothing for a CPU. An upload from pinned memory returns before it
// has read that, so the memory must stay as it is until Device::Synchronize.
absl::Status PinHostMemory(Device& device, std::byte* host, int64_t bytes);
void UnpinHostMemory(Device& device, std::byte* host);

// Pins it, and gives the address at which the device's kernels read it across the bus.
absl::StatusOr<std::byte*> MapHostMemory(Device& device, std::byte* host, int64_t bytes);

// Packs rows that lie `stride` bytes apart on the host.
absl::Status UploadRows(Device& device, std::byte* to, const std::byte* host, int64_t rows,
                        int64_t row_bytes, int64_t stride);

// Uploads that a GPU's copy engine makes, in order, while its kernels run. A CPU makes them at
// once.
class UploadQueue {
 public:
  static absl::StatusOr<std::unique_ptr<UploadQueue>> Create(Device& device);
  virtual ~UploadQueue() = default;  // Waits for the uploads.

  // The copy follows all that the device has queued so far. `from` is what MapHostMemory gave.
  virtual absl::Status Start(void* to, std::span<const std::byte> from) = 0;

  // What the device queues from now on follows the uploads that were started. The host goes on.
  virtual absl::Status Await() = 0;
};

}  // namespace ringattn::kernels
