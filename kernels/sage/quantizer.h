// The quantizer of the `hopper` kernel.
#pragma once

#include <memory>

#include "kernels/device.h"

namespace ringattn::kernels::sage {

absl::StatusOr<std::unique_ptr<Quantizer>> PrepareQuantizer(Device& device,
                                                            const AttentionProblem& problem,
                                                            const QuantizerJob& job);

}  // namespace ringattn::kernels::sage
