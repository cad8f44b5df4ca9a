// The position of each token of a shard in its whole sequence.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "encoder/encoder.h"

namespace ringattn::encoder {

// The part of a shard that belongs to one sequence.
std::span<const TokenRange> RangesOf(std::span<const TokenRange> shard, int64_t sequence);

// Of the pass's tokens on this rank, after any prefix. With a `padding_id` it is collective, and
// numbers them as Architecture::padding_id describes, which takes a count of the padding tokens
// that other ranks hold.
absl::StatusOr<std::vector<int32_t>> PositionsOf(kernels::Device& device,
                                                 const internal::Group& group,
                                                 const PassOptions& options,
                                                 std::span<const TokenRange> shard,
                                                 std::span<const int32_t> ids,
                                                 std::optional<int32_t> padding_id);

// Collective. For each sequence, the position of its last token that is not `padding_id`, or 0.
absl::StatusOr<std::vector<int32_t>> LastBeforePadding(
    kernels::Device& device, const internal::Group& group, int64_t sequences,
    std::span<const TokenRange> shard, std::span<const int32_t> ids, int32_t padding_id);

}  // namespace ringattn::encoder
