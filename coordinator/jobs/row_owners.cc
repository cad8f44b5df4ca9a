#include "coordinator/jobs/row_owners.h"

#include <algorithm>

namespace ringattn::coordinator {

std::vector<Run> RowOwners(std::span<const int64_t> lengths, int64_t padded_length,
                           const internal::Layout& layout, internal::Side side) {
  std::vector<int64_t> starts = {0};
  for (const int64_t length : lengths) {
    starts.push_back(starts.back() + std::max(length, padded_length));
  }
  std::vector<std::pair<int64_t, Run>> placed;  // By first row.
  for (int rank = 0; rank < layout.mesh.ranks(); ++rank) {
    const std::vector<TokenRange> shard = !layout.shards ? internal::ShardOf(lengths, layout, rank)
                                          : side == internal::Side::kKey
                                              ? layout.shards->keys[rank]
                                              : layout.shards->queries[rank];
    for (const TokenRange& range : shard) {
      placed.emplace_back(starts[range.sequence] + range.position, Run{rank, range.length});
    }
  }
  std::ranges::sort(placed, {}, [](const auto& entry) { return entry.first; });

  std::vector<Run> runs;
  int64_t row = 0;
  const auto append = [&](Run run) {
    row += run.count;
    if (!runs.empty() && runs.back().rank == run.rank) {
      runs.back().count += run.count;
    } else if (run.count > 0) {
      runs.push_back(run);
    }
  };
  for (const auto& [first_row, run] : placed) {
    append({kPadding, first_row - row});
    append(run);
  }
  append({kPadding, starts.back() - row});
  return runs;
}

Run OwnerCursor::Take(int64_t limit) {
  const Run& rows = rows_[index_];
  const Run bytes = {rows.rank, std::min(limit, rows.count * row_bytes_ - taken_)};
  taken_ += bytes.count;
  if (taken_ == rows.count * row_bytes_) {
    ++index_;
    taken_ = 0;
  }
  return bytes;
}

}  // namespace ringattn::coordinator
