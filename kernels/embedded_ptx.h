// PTX, which the driver compiles for a GPU that the build has no machine code for.
#pragma once

#include <span>
#include <vector>

#include "kernels/capabilities.h"

namespace ringattn::kernels {

// The compute capabilities of this build's PTX.
std::vector<int> EmbeddedPtx();

// The compute capabilities in `machine_code`, and `gpu`'s own if some of `ptx` serves it.
std::vector<int> WithCompiledPtx(const DeviceInfo& gpu, std::span<const int> machine_code,
                                 std::span<const int> ptx);

}  // namespace ringattn::kernels
