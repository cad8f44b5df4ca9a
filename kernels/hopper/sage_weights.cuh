// Turns one tile's scores into E4M3 weights, with no exponential.
//
// E4M3 has eight codes to each doubling, so the byte round(8 * log2(weight) + a constant) stands
// for nearly that weight. Its error is 3.2%, where rounding an exact exponential gives 2.7%, and it
// spares the slowest instructions of the loop. Each weight is divided by its key's boost, and each
// row is then scaled so that its largest in the tile is E4M3's largest, whatever came before.
#pragma once

#include "kernels/cuda/scoring.cuh"
#include "kernels/hopper/wgmma.cuh"

namespace ringattn::kernels::hopper {

class SageWeights {
 public:
  static constexpr int kScores = kPageKeys / 2;
  static constexpr int kKeySteps = kPageKeys / 32;
  // Beyond this step between neighbouring integer scores, in base 2, FromIntegers is not exact
  // enough.
  static constexpr float kCoarsestStep = 0x1p-7F;

  float top[2];  // The score that a row's kLargestE4m3 stands for, in base 2.

  // In base 2, a score is its integer times its row's step. As the step is positive, the integers
  // tell which is the largest.
  __device__ void FromIntegers(const int32_t (&scores)[kScores], const float (&steps)[2],
                               float log2_boost) {
    // The bits of an integer from 0 to 2^24 are also those of a float, 2^-149 times as large. So
    // scores need no conversion once they are lifted above 0.
    constexpr int kLift = 1 << 23;
    constexpr float kRounder = 0x1.8p23F;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      int chains[2] = {max(scores[2 * row], scores[2 * row + 1]),
                       max(scores[2 * row + 4], scores[2 * row + 5])};
#pragma unroll
      for (int i = 8 + 2 * row; i < kScores; i += 4) {
        chains[i / 4 % 2] = __vimax3_s32(chains[i / 4 % 2], scores[i], scores[i + 1]);
      }
      const auto largest = static_cast<float>(max(chains[0], chains[1]));
      const float room = FindTop(row, fmaf(largest, steps[row], -log2_boost), log2_boost);
      // `base_` can hold only whole codes. The slope makes up the fraction, which works because
      // every lifted score is within a quarter of the lift.
      const float slope = 8 * steps[row];
      const float base = fmaf(slope, -kLift, fmaf(room, 8, kLargestCode));
      const float whole = __fadd_rn(base, kRounder) - kRounder;
      slope_[row] = fmaf(base - whole, 1.0F / kLift, slope);
      base_[row] = whole * kSmallest;
    }
#pragma unroll
    for (int i = 0; i < kScores; ++i) levels_[i] = __int_as_float(scores[i] + kLift);
    Pin(levels_);
  }

  // From any scores, masked ones too, which are in base 2 once multiplied by `factor`.
  __device__ void FromFloats(float (&scores)[kScores], float factor, float log2_boost) {
    constexpr float kRange = 32;  // More doublings than E4M3 has.
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float largest = kLowest;  // A row that sees no key here needs a finite top too.
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        if (cuda::RowOf(i) != row) continue;
        scores[i] *= factor;  // Apart from what follows, so that the largest cancels exactly.
        largest = MaxOrNan(largest, scores[i]);
      }
      const float room = FindTop(row, largest - log2_boost, log2_boost);
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        if (cuda::RowOf(i) != row) continue;
        levels_[i] = __saturatef(fmaf(scores[i], -1 / kRange, room * (-1 / kRange)));
      }
      slope_[row] = -8 * kRange * kSmallest;
      base_[row] = kLargestCode * kSmallest;
    }
    Pin(levels_);
  }

  // Adds the same to all of the tile's scores.
  __device__ void Shift(float shift) {
#pragma unroll
    for (float& each : top) each = MaxOrNan(each + shift, kLowest);
  }

  // As P.V's operand. V's columns are in the order that lets every weight stay in its thread.
  __device__ void Pack(uint32_t (&weights)[kKeySteps][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * kKeySteps; ++i) {
      // A negative float's bits are a negative integer, which the packing turns into 0.
      const auto code = [&](int at) {
        const float level = levels_[i / 2 * 8 + i % 2 * 2 + at];
        return __float_as_int(fmaf(level, slope_[i % 2], base_[i % 2]));
      };
      asm("{\n.reg .b32 high;\n"
          "cvt.pack.sat.u8.s32.b32 high, %4, %3, 0;\n"
          "cvt.pack.sat.u8.s32.b32 %0, %2, %1, high;\n}"
          : "=r"(weights[i / 4][i % 4])
          : "r"(code(0)), "r"(code(1)), "r"(code(4)), "r"(code(5)));
    }
    Pin(weights);
  }

 private:
  // The code of kLargestE4m3. Codes stand for up to 6% more than the exponential, and this one for
  // 4% more, which is their mean. So a row's largest weight has no error against the rest.
  static constexpr float kLargestCode = 126;
  static constexpr float kSmallest = 0x1p-149F;
  static constexpr float kLowest = -1e38F;

  // No code stands for a NaN score, so it reaches the results through the top.
  __device__ static float MaxOrNan(float a, float b) {
    float result;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
    return result;
  }

  // From this thread's largest score less its boost. Returns what to add to the thread's scores.
  __device__ float FindTop(int row, float own, float log2_boost) {
    const float pair = MaxOrNan(own, __shfl_xor_sync(~0U, own, 1));
    top[row] = MaxOrNan(pair, __shfl_xor_sync(~0U, pair, 2));
    return -top[row] - log2_boost;
  }

  // A code is the bits of level * slope + base, which is so small that it rounds to an integer.
  float levels_[kScores];
  float slope_[2];
  float base_[2];
};

}  // namespace ringattn::kernels::hopper
