#include "encoder/positions.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/status_macros.h"
#include "encoder/prefix.h"

namespace ringattn::encoder {
namespace {

absl::StatusOr<std::vector<int32_t>> PositionsPastPadding(kernels::Device& device,
                                                          const internal::Group& group,
                                                          const PassOptions& options,
                                                          std::span<const int32_t> ids,
                                                          int32_t padding_id) {
  std::vector<std::vector<TokenRange>> shards;
  size_t most_ranges = 0;
  for (int rank = 0; rank < group.size(); ++rank) {
    shards.push_back(internal::ShardOf(options.lengths, options.layout, rank));
    most_ranges = std::max(most_ranges, shards.back().size());
  }
  const std::vector<TokenRange>& own = shards[group.rank];
  std::vector<int32_t> padding(most_ranges);
  for (size_t i = 0; i < own.size(); ++i) {
    padding[i] = std::ranges::count(ids.subspan(own[i].row, own[i].length), padding_id);
  }
  ASSIGN_OR_RETURN(const std::vector<std::byte> gathered,
                   internal::AllGather(device, group, std::as_bytes(std::span(padding))));

  std::vector<int32_t> skipped(own.size());  // Padding tokens before each of this rank's ranges.
  for (int rank = 0; rank < group.size(); ++rank) {
    const size_t bytes = most_ranges * sizeof(int32_t);
    std::memcpy(padding.data(), gathered.data() + rank * bytes, bytes);
    for (size_t i = 0; i < shards[rank].size(); ++i) {
      if (options.fills != nullptr) options.fills->padding += padding[i];
      const TokenRange& theirs = shards[rank][i];
      for (const TokenRange& range : RangesOf(own, theirs.sequence)) {
        if (theirs.position < range.position) skipped[&range - own.data()] += padding[i];
      }
    }
  }

  const int64_t before = options.first_position - (options.follows ? options.follows->padding : 0);
  std::vector<int32_t> positions(ids.size());
  for (size_t i = 0; i < own.size(); ++i) {
    int64_t next = padding_id + 1 + before + own[i].position - skipped[i];
    for (int64_t row = own[i].row; row < own[i].row + own[i].length; ++row) {
      positions[row] = ids[row] == padding_id ? padding_id : next++;
    }
  }
  return positions;
}

}  // namespace

std::span<const TokenRange> RangesOf(std::span<const TokenRange> shard, int64_t sequence) {
  return {std::ranges::lower_bound(shard, sequence, {}, &TokenRange::sequence),
          std::ranges::upper_bound(shard, sequence, {}, &TokenRange::sequence)};
}

absl::StatusOr<std::vector<int32_t>> PositionsOf(kernels::Device& device,
                                                 const internal::Group& group,
                                                 const PassOptions& options,
                                                 std::span<const TokenRange> shard,
                                                 std::span<const int32_t> ids,
                                                 std::optional<int32_t> padding_id) {
  if (padding_id) return PositionsPastPadding(device, group, options, ids, *padding_id);
  std::vector<int32_t> positions(ids.size());
  for (const TokenRange& range : shard) {
    const auto first = positions.begin() + range.row;
    std::iota(first, first + range.length,
              static_cast<int32_t>(options.first_position + range.position));
  }
  return positions;
}

absl::StatusOr<std::vector<int32_t>> LastBeforePadding(
    kernels::Device& device, const internal::Group& group, int64_t sequences,
    std::span<const TokenRange> shard, std::span<const int32_t> ids, int32_t padding_id) {
  std::vector<int32_t> last(sequences);
  for (const TokenRange& range : shard) {
    int64_t i = range.length - 1;
    while (i >= 0 && ids[range.row + i] == padding_id) --i;
    if (i >= 0) last[range.sequence] = std::max<int64_t>(last[range.sequence], range.position + i);
  }
  const std::span<const std::byte> own = std::as_bytes(std::span(last));
  ASSIGN_OR_RETURN(const std::vector<std::byte> gathered, internal::AllGather(device, group, own));
  std::vector<int32_t> theirs(sequences);
  for (int rank = 0; rank < group.size(); ++rank) {
    std::memcpy(theirs.data(), gathered.data() + rank * own.size(), own.size());
    for (int64_t i = 0; i < sequences; ++i) last[i] = std::max(last[i], theirs[i]);
  }
  return last;
}

}  // namespace ringattn::encoder
