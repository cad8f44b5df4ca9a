// Which weights stay on the device, and which are streamed from host memory. Pure.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"

namespace ringattn::encoder {

// In bytes. A layer's weights are those used between its attention and the next one, so they end
// with the next layer's Q, K and V projections.
struct WeightSizes {
  std::vector<int64_t> layers;
  int64_t words = 0;
  int64_t output_table = 0;  // 0 if the model has no language head, or that is tied.
  int64_t head_tile = 0;     // The least of a language head that is multiplied at once.
  int64_t rest = 0;          // It is always resident.

  int64_t total() const;
  // The least device memory with which the model runs.
  int64_t least() const;
};

// In bytes.
struct DeviceRoom {
  int64_t budget = 0;
  int64_t used = 0;       // By all that a model keeps beside its weights.
  int64_t least_job = 0;  // Of one token.
  int64_t full_job = 0;   // Of one sequence that is long enough to keep the device busy.
  int64_t host = 0;       // All the host's memory.
};

struct WeightSplit {
  bool streams = false;        // If so, the embeddings and the language head are on the host.
  std::vector<bool> streamed;  // For each layer.
  int64_t buffer_bytes = 0;    // Of each of the two buffers.
};

// Everything is resident if that leaves room for the full job. Otherwise jobs get half the budget,
// or the full job's room if that is more, and resident layers fill the rest. FAILED_PRECONDITION
// gives the numbers if even streaming cannot fit the model.
absl::StatusOr<WeightSplit> SplitWeights(const WeightSizes& sizes, const DeviceRoom& room);

}  // namespace ringattn::encoder
