// Runs a checkpoint on ranks that are threads, and compares it with float64.
#pragma once

#include <filesystem>
#include <vector>

#include "encoder/encoder.h"
#include "tests/encoder/checkpoint.h"

namespace ringattn::test {

struct EncodeJob {
  DeviceKind device = DeviceKind::kCpu;
  encoder::ModelOptions model;
  encoder::PassOptions pass;  // Its layout gives the number of ranks. Ids are RandomIds(lengths).
};

struct Encoded {
  std::vector<float> hidden;  // Of the packed sequences.
  std::vector<float> pooled;  // Empty without pooling.
};

// Also fails if the ranks' pooled bits differ, or if one takes more memory than ModelInfo allows.
absl::StatusOr<Encoded> Encode(const std::filesystem::path& folder, const EncodeJob& job);

std::vector<double> PoolReference(std::span<const double> hidden, std::span<const int64_t> lengths,
                                  encoder::Pooling pooling);

// The relative L2 error allowed in TinyBert's hidden states. In 16 bits, each of about 20 roundings
// on the way adds an independent error of at most 2^-11 or 2^-8: sqrt(20) times that.
constexpr double ModelTolerance(DType dtype) {
  return dtype == DType::kF32 ? 5e-6 : 4.5 * (dtype == DType::kF16 ? 0x1p-11 : 0x1p-8);
}

// Checks the hidden states, and what is pooled from them, against TinyBert::Reference.
void ExpectMatchesReference(const TinyBert& bert, EncodeJob job);

}  // namespace ringattn::test
