// Which rank each byte of a client's tensor belongs to. Pure.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ringattn/plan/sharding.h"

namespace ringattn::coordinator {

inline constexpr int kPadding = -1;

// Consecutive rows, or bytes, of one of a job's ranks or of padding.
struct Run {
  int rank = kPadding;
  int64_t count = 0;

  bool operator==(const Run&) const = default;
};

// A tensor's rows from first to last. Each rank's come in the order of its shard, so a shard is
// simply its runs end to end. Every sequence takes up `padded_length` rows, unless that is 0.
std::vector<Run> RowOwners(std::span<const int64_t> lengths, int64_t padded_length,
                           const internal::Layout& layout,
                           internal::Side side = internal::Side::kQuery);

// Walks a tensor's bytes.
class OwnerCursor {
 public:
  OwnerCursor(std::vector<Run> rows, int64_t row_bytes)
      : rows_(std::move(rows)), row_bytes_(row_bytes) {}

  bool done() const { return index_ == rows_.size(); }

  // The next bytes that have one owner: at least 1, and at most `limit`.
  Run Take(int64_t limit);

 private:
  std::vector<Run> rows_;
  int64_t row_bytes_;
  size_t index_ = 0;
  int64_t taken_ = 0;  // Bytes of the current run.
};

}  // namespace ringattn::coordinator
