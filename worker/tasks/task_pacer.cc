#include "worker/tasks/task_pacer.h"

#include "absl/time/clock.h"
#include "base/status_macros.h"

namespace ringattn::worker {

absl::StatusOr<bool> TaskPacer::Admit(double flops, bool on_side_queue) {
  if (flops_ >= slice_flops_) RETURN_IF_ERROR(EndSlice(on_side_queue));
  skipped_ |= stop_.stop_requested();
  if (!skipped_) flops_ += flops;
  return !skipped_;
}

// A GPU keeps the slice that was just queued, so it has work while the host wakes. Other work waits
// behind that one alone.
absl::Status TaskPacer::EndSlice(bool on_side_queue) {
  flops_ = 0;
  std::unique_ptr<kernels::Event>& end = ends_[slices_ % 2];
  if (end == nullptr) {
    ASSIGN_OR_RETURN(end, device_.CreateEvent());
  }
  RETURN_IF_ERROR(end->Record());
  if (++slices_ > 1) RETURN_IF_ERROR(ends_[slices_ % 2]->Wait());
  const absl::Time start = absl::Now();
  device_.UseSideQueue(false);  // Other work expects the main one.
  thread_.StepAside([] {});
  device_.UseSideQueue(on_side_queue);
  aside_ += absl::Now() - start;
  return absl::OkStatus();
}

// On a GPU it is the device's queue that waits, and the host has nothing to give up.
absl::Status TaskPacer::AwaitPeers(absl::FunctionRef<absl::Status()> finish) {
  if (device_.info().kind != DeviceKind::kCpu) return finish();
  absl::Status status;
  thread_.StepAside([&] { status = finish(); });
  return status;
}

}  // namespace ringattn::worker
