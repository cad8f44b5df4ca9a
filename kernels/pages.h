// How Q, K and V are stored in 8 bits. docs/sage.md explains the scheme.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/arithmetic.h"

namespace ringattn::kernels {

inline constexpr int kLargestQuantizedHead = 128;
inline constexpr float kLargestE4m3 = 448;

// A page is one K/V head of this many consecutive keys, as the kernel multiplies them at once.
inline constexpr int kPageKeys = 128;
// In the tensor cores' layout four threads share a row of scores. A page's keys are so ordered that
// each of them meets one run of consecutive keys, and needs only that run's scales.
inline constexpr int kRunKeys = kPageKeys / 4;

// Where K's row and V's column for a page's key lie.
constexpr int KRowOf(int key) { return key % kRunKeys / 2 * 8 + key / kRunKeys * 2 + key % 2; }
constexpr int VColumnOf(int key) { return key % kRunKeys / 4 * 16 + key / kRunKeys * 4 + key % 4; }

// One product takes a whole page of V, and so one scale. A run of smaller values is stored `boost`
// times as large, and its weights are divided by that.
struct alignas(16) RunScales {
  float k;
  float v;  // The page's.
  float log2_boost;
};

// A page holds:
//   K as INT8, [kPageKeys, k_size]
//   V as E4M3, [v_size, kPageKeys]
//   each key's boost as E4M3, like one more channel of V, so that P.V also sums the weights
//   four RunScales
struct PageFormat {
  // From head sizes that are multiples of 8.
  constexpr PageFormat(int head_size, int v_head_size)
      : k_size(static_cast<int>(RoundUp(head_size, 32))), v_size(v_head_size) {}

  int k_size;  // Q's too.
  int v_size;

  constexpr int v_offset() const { return kPageKeys * k_size; }
  constexpr int boosts_offset() const { return v_offset() + kPageKeys * v_size; }
  constexpr int scales_offset() const { return boosts_offset() + kPageKeys; }
  constexpr int bytes_per_key() const { return k_size + v_size + 2; }
  constexpr int bytes() const { return kPageKeys * bytes_per_key(); }
};
static_assert(4 * sizeof(RunScales) <= kPageKeys);

struct alignas(8) QueryScale {
  float scale;
  float offset;  // q . (K's centre), which centring took from each of this query's products.
};

// What was taken from every key and value of one sequence and K/V head.
struct Centres {
  float k[kLargestQuantizedHead];
  float v[kLargestQuantizedHead];
};

// Device memory, all dense.
struct QuantizedOperands {
  const int8_t* q = nullptr;             // [rows, heads, k_size]
  const QueryScale* q_scales = nullptr;  // [rows, heads]
  const std::byte* pages = nullptr;      // [key_rows / kPageKeys, kv_heads]
  const Centres* centres = nullptr;      // [sequences, kv_heads]
};

}  // namespace ringattn::kernels
