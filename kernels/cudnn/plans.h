// A GPU's cuDNN execution plans, which the whole process shares.
#pragma once

#include "kernels/cudnn/graph.h"
#include "kernels/device.h"

namespace ringattn::kernels::cudnn {

// The first time that it meets a variant, it compiles that and waits for a trial on known values.
// A variant that fails once stays failed.
absl::Status TryVariant(Device& device, const Variant& variant);

// Queues attention. A new shape first needs a plan, which takes about a tenth of a second, since
// NVRTC has the variant's code in its cache.
absl::Status RunPlan(Device& device, const Shape& shape, const Arguments& arguments);

}  // namespace ringattn::kernels::cudnn
