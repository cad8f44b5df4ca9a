// Attention in float64, straight from its definition. It shares no code with the kernels or the
// plan.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ringattn/spec.h"

namespace ringattn::test {

// Whole packed tensors, [tokens, heads, size], holding values that the spec's type can hold.
struct Inputs {
  std::vector<float> q, k, v, dense_bias;
  std::vector<uint8_t> block_mask;  // If the spec has one without its values.
};

struct Expected {
  std::vector<double> out;  // [tokens, heads, v_head_size]
  std::vector<double> lse;  // [tokens, heads]
};

// Standard normal values, rounded to `dtype`.
std::vector<float> RandomValues(DType dtype, int64_t count, uint64_t seed);
// With its values, for `spec`'s lengths. Each block is kept with the probability `density`.
BlockMask RandomBlockMask(const AttentionSpec& spec, int block_size, int heads, double density,
                          uint64_t seed);
Inputs RandomInputs(const AttentionSpec& spec, uint64_t seed);

Expected ReferenceAttention(const AttentionSpec& spec, const Inputs& inputs);

// NaN if `got` holds one.
double RelativeError(std::span<const float> got, std::span<const double> want);

// The largest error relative to max(|want|, 1). Infinite unless -inf stands exactly where wanted.
double LseError(std::span<const float> got, std::span<const double> want);

// For RelativeError on random inputs: a little over what rounding the weights and the output costs.
constexpr double Tolerance(DType dtype) {
  return dtype == DType::kF32 ? 2e-5 : dtype == DType::kF16 ? 4e-4 : 3.2e-3;
}
inline constexpr double kLseTolerance = 1e-4;

inline constexpr double kSageTolerance = 6e-2;
inline constexpr double kSageLseTolerance = 0.15;

}  // namespace ringattn::test
