// Takes one rank's shard of a batch from ids to results: checks it, paces its layers, and pools.
#pragma once

#include <memory>
#include <span>

#include "encoder/network.h"

namespace ringattn::encoder {

// Sets the fields of `info` that bound a pass's memory.
void DescribePassMemory(const Architecture& architecture, DeviceKind device, ModelInfo& info);

// As Model::Start.
absl::StatusOr<std::unique_ptr<Pass>> StartPass(const Network& network, internal::Group group,
                                                const PassOptions& options,
                                                std::span<const int32_t> ids);

}  // namespace ringattn::encoder
