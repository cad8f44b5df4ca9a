#include "link/rows.h"

#include <algorithm>

#include "base/status_macros.h"

namespace ringattn::link {

bool FitsIn(const v1::TensorRows& rows, int64_t bytes) {
  if (rows.runs().empty()) return true;
  if (rows.runs_size() % 2 != 0 || rows.offset() < 0 || rows.offset() > bytes ||
      rows.row_bytes() <= 0 || rows.row_bytes() > std::min(rows.stride(), bytes - rows.offset())) {
    return false;
  }
  const int64_t room = (bytes - rows.offset() - rows.row_bytes()) / rows.stride() + 1;
  for (int run = 0; run < rows.runs_size(); run += 2) {
    const int64_t first = rows.runs(run);
    const int64_t count = rows.runs(run + 1);
    if (first < 0 || count < 0 || count > room - first) return false;
  }
  return true;
}

absl::Status ForEachBlock(const v1::TensorRows& rows, int64_t limit,
                          const std::function<absl::Status(const Block&)>& visit) {
  const int64_t stride = rows.stride();
  for (int run = 0; run < rows.runs_size(); run += 2) {
    const int64_t end = (rows.runs(run) + rows.runs(run + 1)) * stride;
    const bool spaced = rows.row_bytes() < stride;
    const int64_t step = spaced ? std::max<int64_t>(limit / rows.row_bytes(), 1) * stride : limit;
    for (int64_t at = rows.runs(run) * stride; at < end; at += step) {
      const int64_t span = std::min(step, end - at);
      RETURN_IF_ERROR(visit(spaced
                                ? Block{rows.offset() + at, span / stride, rows.row_bytes(), stride}
                                : Block{rows.offset() + at, 1, span, span}));
    }
  }
  return absl::OkStatus();
}

}  // namespace ringattn::link
