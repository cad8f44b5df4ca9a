// Checks of each encoder operation against float64, which the CPU and the GPU both must pass.
#pragma once

#include "ringattn/types.h"

namespace ringattn::test {

void ExpectOpsMatchReference(DeviceKind kind, DType dtype, int rows, int width,
                             bool batch_invariant = false);

// On a GPU. Skips the test where FP8 does not run.
void ExpectFp8MatchesReference(DType dtype, int rows, int width);

}  // namespace ringattn::test
