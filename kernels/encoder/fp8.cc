#include "kernels/encoder/fp8.h"

#include <algorithm>
#include <bit>
#include <cmath>

// Written on bits and free of branches, so that the loops vectorise on any processor.
namespace ringattn::kernels {
namespace {

constexpr int32_t kInfinity = 0x7F800000;

int32_t MagnitudeBits(float value) { return std::bit_cast<int32_t>(value) & 0x7FFFFFFF; }

}  // namespace

float FromFp8(uint8_t code) {
  const uint32_t magnitude = code & 0x7FU;
  const auto normal = std::bit_cast<float>((magnitude << 20) + (120U << 23));
  const float finite = magnitude < 8 ? static_cast<float>(magnitude) * 0x1p-9F : normal;
  return magnitude == 0x7F ? NAN : code < 0x80 ? finite : -finite;
}

void ToFp8(std::span<const float> values, float scale, uint8_t* codes) {
  const float inverse = 1 / scale;
  for (size_t i = 0; i < values.size(); ++i) {
    const float value = values[i] * inverse;
    const int32_t magnitude = std::min(MagnitudeBits(value), std::bit_cast<int32_t>(kLargestFp8));
    const int32_t normal = (magnitude - (120 << 23) + 0x7FFFF + ((magnitude >> 20) & 1)) >> 20;
    // The last bit of 2^14 is worth 2^-9, so the sum is rounded as a subnormal is.
    const int32_t subnormal =
        std::bit_cast<int32_t>(std::bit_cast<float>(magnitude) + 0x1p14F) & 15;
    const int32_t finite = magnitude < (121 << 23) ? subnormal : normal;
    codes[i] = (MagnitudeBits(value) > kInfinity ? 0x7F : finite) |
               ((std::bit_cast<int32_t>(value) >> 24) & 0x80);
  }
}

float LargestMagnitude(std::span<const float> values) {
  int32_t largest = 0;
  for (const float value : values) largest = std::max(largest, MagnitudeBits(value));
  return std::bit_cast<float>(largest);
}

}  // namespace ringattn::kernels
