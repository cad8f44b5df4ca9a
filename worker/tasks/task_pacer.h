// Has a task share its rank's device with the others, a slice each in turn.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <stop_token>
#include <utility>

#include "absl/time/time.h"
#include "kernels/device.h"
#include "ringattn/pacer.h"
#include "worker/device_thread.h"

namespace ringattn::worker {

// For the device's thread.
class TaskPacer final : public internal::Pacer {
 public:
  TaskPacer(kernels::Device& device, DeviceThread& thread, double slice_flops, std::stop_token stop)
      : device_(device), thread_(thread), slice_flops_(slice_flops), stop_(std::move(stop)) {}

  double slice_flops() const override { return slice_flops_; }
  absl::StatusOr<bool> Admit(double flops, bool on_side_queue) override;
  absl::Status AwaitPeers(absl::FunctionRef<absl::Status()> finish) override;

  bool skipped() const { return skipped_; }
  // For how long it has let other work through since it was last asked.
  absl::Duration TakeTimeAside() { return std::exchange(aside_, {}); }

 private:
  absl::Status EndSlice(bool on_side_queue);

  kernels::Device& device_;
  DeviceThread& thread_;
  const double slice_flops_;
  const std::stop_token stop_;
  double flops_ = 0;  // Of the current slice.
  int64_t slices_ = 0;
  std::array<std::unique_ptr<kernels::Event>, 2> ends_;  // Of the last two slices.
  absl::Duration aside_;
  bool skipped_ = false;
};

}  // namespace ringattn::worker
