// Chooses the kernel for one rank's work.
#pragma once

#include "kernels/device.h"

namespace ringattn::kernels {

// The first kernel, from `first` on, that takes all of this work on `device`. Unlike the capability
// table alone, it knows the masks, biases and sizes that `cudnn` leaves to the next kernel.
absl::StatusOr<KernelKind> ChooseKernel(Device& device, const AttentionProblem& problem,
                                        const BlockSchedule& schedule, KernelKind first);

}  // namespace ringattn::kernels
