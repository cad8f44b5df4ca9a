// Attention by cuDNN, for GPUs that have no kernel of their own here.
#pragma once

#include <memory>

#include "kernels/device.h"

namespace ringattn::kernels::cudnn {

// Whether PrepareAttention will take this work, also once it is cut into slices. Only cuDNN knows
// its limits on each GPU, so this compiles what the work needs.
bool Takes(Device& device, const AttentionProblem& problem, const BlockSchedule& schedule);

// Until a query's last step, its row of the output holds partial results.
absl::StatusOr<std::unique_ptr<BlockKernel>> PrepareAttention(Device& device,
                                                              const AttentionProblem& problem,
                                                              const BlockSchedule& schedule);

}  // namespace ringattn::kernels::cudnn
