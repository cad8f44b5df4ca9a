// Gives a job its block mask: a client's, or a random one for a benchmark. Pure.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "ringattn/plan/valid_spec.h"
#include "ringattn/v1/ringattn.pb.h"

namespace ringattn::coordinator {

// docs/api.md lists both. The second counts each row of the mask once for each sequence that has
// queries in it, and bounds the time that planning takes.
inline constexpr int64_t kMaxMaskBytes = int64_t{32} << 20;
inline constexpr int64_t kMaxMaskRows = int64_t{1} << 22;

// From the field, which may be unset.
absl::StatusOr<int> BlockSizeOf(int32_t field);

absl::StatusOr<internal::ValidSpec> WithBlockMask(const internal::ValidSpec& spec,
                                                  const v1::BlockMask& mask);

// Each row keeps the nearest whole number of blocks to `density` of them, and at least one. The
// draw is always the same. Heads have a mask each, or share one if that would pass a limit.
absl::StatusOr<internal::ValidSpec> WithRandomBlockMask(const internal::ValidSpec& spec,
                                                        double density, int32_t block_size);

}  // namespace ringattn::coordinator
