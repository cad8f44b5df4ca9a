// A small attention with a known result, to see that cuDNN does on this GPU what it is asked.
//
// It accepts some graphs that it does not obey: asked for fp32 results, it writes 16 bits.
#pragma once

#include "absl/functional/function_ref.h"
#include "kernels/cudnn/graph.h"
#include "kernels/device.h"

namespace ringattn::kernels::cudnn {

// `queue` runs one call on the device. This waits for it.
absl::Status RunTrial(Device& device, const Variant& variant,
                      absl::FunctionRef<absl::Status(const Shape&, const Arguments&)> queue);

}  // namespace ringattn::kernels::cudnn
