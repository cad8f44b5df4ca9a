// How a job's block mask goes from the coordinator to its ranks.
#pragma once

#include "absl/status/statusor.h"
#include "ringattn/internal/cluster.pb.h"
#include "ringattn/plan/valid_spec.h"

namespace ringattn::daemon {

// Adds the spec's mask, if it has a known one.
void AddBlockMask(const internal::ValidSpec& spec, internal::Attention& attention);

// `spec` with any mask that `attention` has, validated.
absl::StatusOr<internal::ValidSpec> WithBlockMask(AttentionSpec spec,
                                                  const internal::Attention& attention);

}  // namespace ringattn::daemon
