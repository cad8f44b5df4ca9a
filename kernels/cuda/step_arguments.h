// The arguments of one step's launch, for any GPU attention kernel.
#pragma once

#include <cstdint>

#include "kernels/tiles.h"

namespace ringattn::kernels::cuda {

// Plain data, passed to a kernel by value.
struct Scoring {
  float scale;
  float softcap;
  Mask mask;
  BiasKind bias;
  const void* table;  // Bias::table on the device, or the dense bias.
  int32_t radius;
  DType dense_dtype;
  int64_t dense_queries;
  int64_t dense_keys;
};

struct StepArguments {
  const Tile* tiles;  // This step's.
  int32_t tile_count;
  const KeySegment* spans;
  float* states;  // [slots, heads, floats_per_state]
  int32_t heads;
  int32_t first_head;
  int32_t heads_per_kv_head;
  int32_t head_size;
  int32_t v_head_size;
  DType out_dtype;
  Scoring scoring;
  Operands operands;

  constexpr int32_t KvHead(int32_t head) const {
    return (first_head + head) / heads_per_kv_head - first_head / heads_per_kv_head;
  }
  constexpr int32_t KvHeads() const { return KvHead(heads - 1) + 1; }
};

// Whether scores need more than the scale and the mask.
inline bool IsAdjusted(const AttentionProblem& problem) {
  return problem.softcap > 0 || problem.bias.kind != BiasKind::kNone;
}

}  // namespace ringattn::kernels::cuda
