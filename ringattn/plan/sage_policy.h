// Where 8-bit attention can run. Pure, so that the coordinator decides for all of a job's ranks.
#pragma once

#include <optional>
#include <string>

#include "ringattn/spec.h"

namespace ringattn::internal {

// Why `kernel` cannot run `spec` with these blocks, as a clause for a note. With kAuto, why none
// can. Ranks must agree on what travels: if any has an obstacle, all must leave `spec.sage` unset.
std::optional<std::string> SageObstacle(const AttentionSpec& spec, const Sage& sage,
                                        KernelKind kernel);

}  // namespace ringattn::internal
