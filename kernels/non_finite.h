// Tells NaN and infinity from other values by their bits, for several values at once.
#pragma once

#include <cstdint>

#include "ringattn/types.h"

namespace ringattn::kernels {

// The exponents of the values that fill a word.
constexpr uint64_t ExponentBits(DType dtype) {
  return dtype == DType::kF32   ? 0x7F80'0000'7F80'0000
         : dtype == DType::kF16 ? 0x7C00'7C00'7C00'7C00
                                : 0x7F80'7F80'7F80'7F80;
}

// A bit for each value of `word` that is not finite. Its exponent is all ones, so adding one to it
// carries into the sign's place.
constexpr uint64_t NonFiniteIn(uint64_t word, uint64_t exponents) {
  const uint64_t ones = exponents & ~(exponents << 1);
  return ((word & exponents) + ones) & ~exponents;
}

}  // namespace ringattn::kernels
