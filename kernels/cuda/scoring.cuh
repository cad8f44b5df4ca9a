// Masks, biases and the online softmax, on scores in the tensor cores' accumulator layout.
//
// mma.sync and wgmma share that layout. A thread holds two rows, 8 apart, and in each group of 8
// columns the two at 2 * (lane % 4). Score i is in row (i / 2) % 2 and group i / 4.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <climits>
#include <cmath>
#include <type_traits>

#include "kernels/cuda/step_arguments.h"

namespace ringattn::kernels::cuda {

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

__device__ constexpr int RowOf(int i) { return (i / 2) % 2; }

// Which of a tile's keys a thread meets first, and which at score i, counted from that one.
struct KeysInOrder {
  __device__ static int First() { return static_cast<int>(threadIdx.x % 4) * 2; }
  __device__ static constexpr int At(int i) { return i / 4 * 8 + i % 2; }
};
struct KeysInPage {
  __device__ static int First() { return static_cast<int>(threadIdx.x % 4) * kRunKeys; }
  __device__ static constexpr int At(int i) { return i / 4 * 2 + i % 2; }
};

__device__ inline float FastExp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The hardware's tanh is good to 11 bits, which a cap of 50 would magnify into the weights.
__device__ inline float Tanh(float x) { return 1 - __fdividef(2, FastExp2(2 * kLog2E * x) + 1); }

template <typename T>
__device__ inline uint32_t PackPair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

// Writes this thread's part of one query's output: row `half` of its accumulator, times `inverse`.
template <typename T, int N>
__device__ inline void StoreRow(const StepArguments& step, int64_t row, int head, int half,
                                float inverse, const float (&accumulator)[N]) {
  const int64_t first =
      row * step.operands.out.stride + head * step.v_head_size + KeysInOrder::First();
  const auto store = [&](auto* out, auto pack) {
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      const float* pair = &accumulator[4 * i + 2 * half];
      if (8 * i >= step.v_head_size) continue;
      const auto packed = pack(pair[0] * inverse, pair[1] * inverse);
      *reinterpret_cast<std::remove_const_t<decltype(packed)>*>(out + first + 8 * i) = packed;
    }
  };
  if (step.out_dtype == DType::kF32) {
    store(static_cast<float*>(step.operands.out.data), [](float low, float high) {
      return float2{low, high};
    });
  } else {
    store(static_cast<T*>(step.operands.out.data),
          [](float low, float high) { return PackPair<T>(low, high); });
  }
}

// One head's T5 bias, where it is constant: at offsets of `radius` or more either way.
struct FarBias {
  float before;  // In base 2.
  float after;
  int radius;

  __device__ static FarBias Of(const Scoring& scoring, int head) {
    if (scoring.bias != BiasKind::kByOffset || scoring.softcap > 0) return {0, 0, INT_MAX};
    const int radius = scoring.radius;
    const float* table =
        static_cast<const float*>(scoring.table) + int64_t{head} * (2 * radius + 1);
    const float before = __ldg(table) * kLog2E;
    const float after = __ldg(table + 2 * radius) * kLog2E;
    return {before, after, SwampsScores(before) | SwampsScores(after) ? INT_MAX : radius};
  }

  // Such a shift would round the scores out of the softmax's reference, but not out of its weights.
  __device__ static bool SwampsScores(float shift) { return fabsf(shift) > 0x1p20F; }
};

// Some queries, in whole warps, against one tile of keys.
struct ScoreTile {
  int head;            // The job's.
  int query_position;  // Of row 0.
  int query_index;     // Of row 0.
  int rows;
  int thread_row;  // This thread's first.
  int key_position;
  int keys;  // Columns from here on hold no key of this block.

  // r at this thread's first score.
  template <typename Keys>
  __device__ int ThreadOffset() const {
    return key_position + Keys::First() - query_position - thread_row;
  }
  __device__ int LowestOffset() const { return key_position - (query_position + rows - 1); }
  __device__ int HighestOffset() const { return key_position + keys - 1 - query_position; }

  // Whether it has `width` keys, and every query sees them all.
  __device__ bool IsWhole(const Mask& mask, int width) const {
    return (keys == width) & (LowestOffset() >= -mask.left) & (HighestOffset() <= mask.right);
  }
};

// A score in base 2 is factor * (stored value) + shift. Keeping the two apart folds the scale, and
// a bias that is constant over the tile, into the softmax's own multiply-add.
struct Affine {
  float factor;
  float shift;
};

template <typename Keys = KeysInOrder, int N>
__device__ inline void ApplyMask(const Mask& mask, const ScoreTile& tile, float (&scores)[N]) {
  if (tile.IsWhole(mask, 2 * N)) return;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int diagonal = 8 * row - tile.ThreadOffset<Keys>();
    const int first = diagonal - mask.left;
    const int last = min(diagonal + mask.right, tile.keys - 1 - Keys::First());
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (RowOf(i) == row && (Keys::At(i) < first || Keys::At(i) > last)) scores[i] = -INFINITY;
    }
  }
}

// For a warp's queries, which are in run `run` of their tile. `hidden` is a KeptSpan's.
template <typename Keys = KeysInOrder, int N>
__device__ inline void ApplyBlockMask(int hidden, int run, const ScoreTile& tile,
                                      float (&scores)[N]) {
  constexpr int kSide = KeptSpan::kSide;
  if (hidden == 0) return;
#pragma unroll 1
  for (int begin = tile.key_position & -kSide; begin < tile.key_position + tile.keys;
       begin += kSide) {
    if ((hidden >> (4 * run + (begin / kSide & 3)) & 1) == 0) continue;
    const int first = begin - tile.key_position - Keys::First();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (static_cast<unsigned>(Keys::At(i) - first) < kSide) scores[i] = -INFINITY;
    }
  }
}

template <typename T, typename Keys, int N>
__device__ inline void AddDenseBias(const Scoring& scoring, const ScoreTile& tile, float factor,
                                    float (&scores)[N]) {
  const int columns = tile.keys - Keys::First();
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    // Rows past the last query are never stored, so any readable values do for them.
    const int64_t query =
        min(int64_t{tile.query_index} + tile.thread_row + 8 * row, scoring.dense_queries - 1);
    const T* bias = static_cast<const T*>(scoring.table) +
                    (tile.head * scoring.dense_queries + query) * scoring.dense_keys +
                    tile.key_position + Keys::First();
    asm("" : "+l"(bias));  // Or the compiler works out the whole address again for each column.
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (RowOf(i) == row && Keys::At(i) < columns) {
        scores[i] = fmaf(scores[i], factor, static_cast<float>(__ldg(bias + Keys::At(i))));
      }
    }
  }
}

// Applies the cap and the bias to q.k.
template <typename Keys = KeysInOrder, int N>
__device__ inline Affine Adjust(const Scoring& scoring, const ScoreTile& tile, float (&scores)[N]) {
  float factor = scoring.scale;
  if (scoring.softcap > 0) {
    const float inner = __fdividef(scoring.scale, scoring.softcap);
#pragma unroll
    for (int i = 0; i < N; ++i) scores[i] = Tanh(scores[i] * inner);
    factor = scoring.softcap;
  }
  const auto* table = static_cast<const float*>(scoring.table);
  if (scoring.bias == BiasKind::kNone) return {factor * kLog2E, 0};
  if (scoring.bias == BiasKind::kByOffset) {
    const int radius = scoring.radius;
    const float* centre = table + int64_t{tile.head} * (2 * radius + 1) + radius;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int offset = tile.ThreadOffset<Keys>() + Keys::At(i) - 8 * RowOf(i);
      scores[i] = fmaf(scores[i], factor, __ldg(centre + max(-radius, min(offset, radius))));
    }
  } else if (scoring.bias == BiasKind::kAlibi) {
    const float slope = __ldg(table + tile.head);
    const auto offset = static_cast<float>(tile.ThreadOffset<Keys>());
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = fmaf(scores[i], factor, -slope * fabsf(offset + (Keys::At(i) - 8 * RowOf(i))));
    }
  } else if (scoring.dense_dtype == DType::kF32) {
    AddDenseBias<float, Keys>(scoring, tile, factor, scores);
  } else if (scoring.dense_dtype == DType::kF16) {
    AddDenseBias<__half, Keys>(scoring, tile, factor, scores);
  } else {
    AddDenseBias<__nv_bfloat16, Keys>(scoring, tile, factor, scores);
  }
  // A bias may be huge, such as -1e9. If this product were fused into the softmax's subtraction,
  // the largest score would not cancel exactly, and its weight could overflow.
#pragma unroll
  for (int i = 0; i < N; ++i) scores[i] = __fmul_rn(scores[i], kLog2E);
  return {1, 0};
}

// Whether a tile's scores need Adjust, given that the problem's do.
__device__ inline bool IsNear(const FarBias& far, const ScoreTile& tile) {
  return __any_sync(~0U, tile.HighestOffset() > -far.radius && tile.LowestOffset() < far.radius);
}

// The scale and bias of any other tile.
template <bool kAdjusted>
__device__ inline Affine Plain(const Scoring& scoring, const FarBias& far, const ScoreTile& tile) {
  const float shift = tile.HighestOffset() <= -far.radius ? far.before : far.after;
  return {scoring.scale * kLog2E, kAdjusted ? shift : 0};
}

// Turns q.k into masked scores. kAdjusted is IsAdjusted(problem).
template <bool kAdjusted, int N>
__device__ inline Affine Score(const Scoring& scoring, const ScoreTile& tile, float (&scores)[N]) {
  const FarBias far = kAdjusted ? FarBias::Of(scoring, tile.head) : FarBias{};
  const Affine affine = kAdjusted && IsNear(far, tile) ? Adjust(scoring, tile, scores)
                                                       : Plain<kAdjusted>(scoring, far, tile);
  ApplyMask(scoring.mask, tile, scores);
  return affine;
}

// The running statistics of a thread's two rows, in base 2.
struct Softmax {
  // The reference may trail the true maximum by this much. Weights then reach 2^kSlack, which is
  // harmless, and in return most tiles need neither their exact maximum nor a rescaled accumulator.
  static constexpr float kSlack = 4;

  float reference[2] = {-INFINITY, -INFINITY};
  float sum[2] = {0, 0};  // Of this thread's columns alone, until JoinSums.
  bool bounded = false;   // Whether MayExceedSlack can say no. It is the same throughout the warp.

  // Turns scores into weights. The accumulator must then be multiplied by `decay`.
  template <int N>
  __device__ void Weigh(Affine affine, float (&scores)[N], float (&decay)[2]) {
    FollowScores(affine, scores, decay);
    Exponentiate(affine, scores);
  }

  // The first half of Weigh, which moves the references if they trail too far. Votes only skip work
  // that would change nothing, so a row's bits owe nothing to the other rows of its warp.
  template <int N>
  __device__ void FollowScores(Affine affine, const float (&scores)[N], float (&decay)[2]) {
    decay[0] = decay[1] = 1;
    if (!bounded ||
        __any_sync(~0U, MayExceedSlack<0>(affine, scores) | MayExceedSlack<1>(affine, scores))) {
      const float top[2] = {Largest<0>(affine, scores), Largest<1>(affine, scores)};
      if (__any_sync(~0U, ExceedsSlack(0, top[0]) | ExceedsSlack(1, top[1]))) {
        decay[0] = MoveReference(0, top[0]);
        decay[1] = MoveReference(1, top[1]);
      }
      bounded = !__any_sync(~0U, ExceedsSlack(0, affine.shift) | ExceedsSlack(1, affine.shift));
    }
  }

  template <int N>
  __device__ void Exponentiate(Affine affine, float (&scores)[N]) {
    float base[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      base[row] = reference[row] == -INFINITY ? 0 : affine.shift - reference[row];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = FastExp2(fmaf(scores[i], affine.factor, base[RowOf(i)]));
      sum[RowOf(i)] += scores[i];
    }
  }

  template <int N>
  __device__ static void Rescale(const float (&decay)[2], float (&accumulator)[N]) {
    if (!__any_sync(~0U, decay[0] != 1 || decay[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < N; ++i) accumulator[i] *= decay[RowOf(i)];
  }

  // Gives all four threads of a row its whole sum. For whole warps.
  __device__ void JoinSums() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      sum[row] += __shfl_xor_sync(~0U, sum[row], 1);
      sum[row] += __shfl_xor_sync(~0U, sum[row], 2);
    }
  }

  // After JoinSums: what to multiply a row's accumulator by, and its natural log-sum-exp.
  __device__ void Finish(int row, float& inverse, float& lse) const {
    inverse = sum[row] == 0 ? 0 : __frcp_rn(sum[row]);
    lse = (reference[row] + __log2f(sum[row])) * kLn2;
  }

  __device__ bool ExceedsSlack(int row, float score) const {
    return score > reference[row] + kSlack;
  }

  // Tests an upper bound, max(scores, 0). Floats from 0 up are ordered as their bits are, and
  // Hopper takes the maximum of three integers in one instruction.
  template <int kRow, int N>
  __device__ bool MayExceedSlack(Affine affine, const float (&scores)[N]) const {
    int top[2] = {0, 0};
#pragma unroll
    for (int i = 2 * kRow; i < N; i += 4) {
      int& chain = top[i / 4 % 2];
      chain = __vimax3_s32(chain, __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
    }
    const float bound = fmaf(__int_as_float(max(top[0], top[1])), affine.factor, affine.shift);
    return !(bound <= reference[kRow] + kSlack);
  }

  // Of this thread's scores in a row.
  template <int kRow, int N>
  __device__ static float Largest(Affine affine, const float (&scores)[N]) {
    float top[2] = {scores[2 * kRow], scores[2 * kRow + 1]};
#pragma unroll
    for (int i = 4 + 2 * kRow; i < N; i += 4) {
      top[0] = fmaxf(top[0], scores[i]);
      top[1] = fmaxf(top[1], scores[i + 1]);
    }
    return fmaf(fmaxf(top[0], top[1]), affine.factor, affine.shift);
  }

  // Raises a row's reference to its true maximum if it trails too far, and returns the decay.
  __device__ float MoveReference(int row, float top) {
    top = fmaxf(top, __shfl_xor_sync(~0U, top, 1));
    top = fmaxf(top, __shfl_xor_sync(~0U, top, 2));
    if (!ExceedsSlack(row, top)) return 1;
    const float decay = FastExp2(reference[row] - top);
    reference[row] = top;
    sum[row] *= decay;
    return decay;
  }
};

}  // namespace ringattn::kernels::cuda
