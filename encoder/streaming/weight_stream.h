// Brings weights from host memory to the device through two buffers: one is filled while the other
// is read. The host never waits for a copy.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "kernels/host_memory.h"

namespace ringattn::encoder {

// All of a model's passes share it. What a Use method brings is valid for the work that is queued
// before the next one, so a pass calls it again after every pause, in which another pass may have
// taken the buffers. That costs nothing if none has.
class WeightStream {
 public:
  using Piece = std::span<const std::byte>;  // Of a buffer from KeepOnHost.

  struct Layer {
    kernels::Buffer host;        // Empty if the layer is resident.
    kernels::LentMemory memory;  // Its tensors are carved from this.
  };

  static absl::StatusOr<std::unique_ptr<WeightStream>> Create(kernels::Device& device, int layers,
                                                              int64_t buffer_bytes);

  Layer& layer(int index) { return layers_[index]; }  // For loading.
  int64_t buffer_bytes() const { return buffers_[0].size(); }
  int64_t bytes_per_pass() const;

  // Waits for the device. 0 if no layer is streamed.
  absl::StatusOr<double> MeasureBytesPerSecond();

  // Starts to copy the first streamed layer from `first` up to `end`.
  absl::Status PrefetchLayer(int first, int end);

  // Brings the layer's tensors to the device, and prefetches for the layers from there up to `end`.
  absl::Status UseLayer(int index, int end);

  // Gives `piece` on the device, and starts to copy `next`, which may be empty.
  absl::StatusOr<std::byte*> Use(Piece piece, Piece next);

 private:
  WeightStream(kernels::Device& device, int layers) : device_(device), layers_(layers) {}

  Piece FirstStreamed(int first, int end) const;
  absl::Status Prefetch(Piece piece);

  kernels::Device& device_;
  std::vector<Layer> layers_;
  // The first is the one in use, and the second the one that is filled.
  std::array<kernels::Buffer, 2> buffers_;
  std::array<const std::byte*, 2> contents_ = {};  // Where their pieces start on the host.
  std::unique_ptr<kernels::UploadQueue> uploads_;  // Last, as it waits for copies to end.
};

}  // namespace ringattn::encoder
