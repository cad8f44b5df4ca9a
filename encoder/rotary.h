// Rotary positions: the frequency of each pair of a head's values, under each kind of scaling.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "encoder/checkpoint/json.h"

namespace ringattn::encoder {

struct RotarySpec {
  double theta = 0;
  std::vector<float> frequencies;  // [head_size / 2], in radians a position.
  float amplitude = 1;             // Of the cosines and sines.

  // Dynamic scaling raises theta for a sequence that is longer than `dynamic_from`.
  int64_t dynamic_from = INT64_MAX;
  double dynamic_factor = 1;

  // For a sequence of this length, whatever else its batch holds.
  std::vector<float> FrequenciesFor(int64_t length) const;
};

// What a family knows of its rotary positions.
struct RotaryBasis {
  Json theta;  // Where older files keep the base, outside rope_parameters.
  double default_theta = 0;
  int head_size = 0;
  int64_t positions = 0;
};

// For a family whose layers rotate alike. Its rope_scaling stands in place of rope_parameters.
absl::StatusOr<RotarySpec> ParseRotary(const Json& config, const RotaryBasis& basis);

// For one whose rope_parameters has an entry for each type of layer. If `scaled`, the fields of
// rope_scaling replace that entry's.
absl::StatusOr<RotarySpec> ParseLayerRotary(const Json& config, const char* layer_type, bool scaled,
                                            const RotaryBasis& basis);

}  // namespace ringattn::encoder
