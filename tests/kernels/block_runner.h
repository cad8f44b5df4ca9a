// Runs a kernel on one device, with each sequence's keys dealt out over several steps.
#pragma once

#include <vector>

#include "kernels/device.h"
#include "ringattn/spec.h"
#include "tests/support/reference.h"

namespace ringattn::test {

struct Computed {
  std::vector<float> out;
  std::vector<float> lse;
};

// `spec` has no defaults left, and a bias that is ALiBi or dense. Outputs start as NaN. With
// `apart`, the steps run side by side and are merged. Otherwise a second pass runs each step in
// parts of `share`.
absl::StatusOr<Computed> RunBlocks(kernels::Device& device, KernelKind kind,
                                   const AttentionSpec& spec, const Inputs& inputs, int steps,
                                   bool apart = false, double share = 1);

}  // namespace ringattn::test
