// FP8 as E4M3: a sign, 4 bits of exponent and 3 of mantissa, with a NaN and no infinity.
#pragma once

#include <cstdint>
#include <span>

namespace ringattn::kernels {

inline constexpr float kLargestFp8 = 448;

// The scale for values of up to this magnitude. It is never so small that a ratio of two overflows.
constexpr float Fp8Scale(float largest) {
  return (largest > 0x1p-40F ? largest : 0x1p-40F) * (1 / kLargestFp8);
}

float FromFp8(uint8_t code);

// Rounds values / scale to the nearest, with ties to even. It saturates, and keeps a NaN.
void ToFp8(std::span<const float> values, float scale, uint8_t* codes);

float LargestMagnitude(std::span<const float> values);

}  // namespace ringattn::kernels
