// config.json's quantization_config, for checkpoints that store their matrices in FP8.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "encoder/checkpoint/json.h"

namespace ringattn::encoder {

// The part of a matrix that one scale multiplies.
struct ScaleBlock {
  static constexpr int64_t kWhole = int64_t{1} << 40;

  int64_t rows = kWhole;
  int64_t columns = kWhole;
};

// Each tensor's own type says whether it is FP8, so the lists of modules add nothing.
struct Quantization {
  std::vector<ScaleBlock> blocks = {{}};  // Those that its matrices may have.
  bool multiplies_in_fp8 = true;          // False if its authors multiply in 16 bits.
  std::vector<std::string> warnings;
};

// Empty if there is none. Takes transformers' "fp8" and the FP8 schemes of "compressed-tensors",
// and refuses every other method and setting by name.
absl::StatusOr<std::optional<Quantization>> ParseQuantization(const Json& config);

}  // namespace ringattn::encoder
