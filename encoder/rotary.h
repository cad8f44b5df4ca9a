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

// `parameters` is config.json's rope_scaling or rope_parameters, and may be missing. Older files
// keep the base outside it, in `theta`.
absl::StatusOr<RotarySpec> ParseRotary(const Json& parameters, const Json& theta,
                                       double default_theta, const Json& config, int head_size,
                                       int64_t positions);

}  // namespace ringattn::encoder
