// An attention kernel that runs each step in slices, and asks its pacer before each.
#pragma once

#include <memory>

#include "kernels/device.h"
#include "ringattn/pacer.h"

namespace ringattn::internal {

class KeptBlocks;

// As Device::PrepareAttention, which is all that it does if `pacer` is null. `on_side_queue` says
// where the kernel will be run, and `kept` how much work a block mask leaves.
absl::StatusOr<std::unique_ptr<kernels::BlockKernel>> PreparePacedAttention(
    kernels::Device& device, Pacer* pacer, KernelKind kind,
    const kernels::AttentionProblem& problem, const kernels::BlockSchedule& schedule,
    bool on_side_queue = false, const KeptBlocks* kept = nullptr);

}  // namespace ringattn::internal
