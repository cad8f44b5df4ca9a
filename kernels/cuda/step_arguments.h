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

// One of the spans that a block mask keeps for a tile and a head.
struct KeptSpan {
  static constexpr int kSide = 64;  // Of the squares that `hidden` tells apart.
  static constexpr int kIndexBits = 24;

  uint32_t index : kIndexBits;  // In StepArguments::spans.
  // Four bits for each run of kSide of the tile's queries. Of those, bit (position / kSide) % 4 is
  // set if that run does not see the span's key at that position.
  uint32_t hidden : 8;
};

// One head of one tile, and its list in StepArguments::kept_spans.
struct alignas(16) KeptItem {
  int32_t tile;
  int32_t head;
  uint32_t first;
  uint32_t count;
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
  BlockMaskShape block_mask;
  // From a SpanLister, or null. Items are in the order in which to take them.
  const KeptItem* kept_items;
  const KeptSpan* kept_spans;

  // An item without a block mask.
  constexpr KeptItem WholeItem(int32_t tile, int32_t head) const {
    return {tile, head, static_cast<uint32_t>(tiles[tile].first_span),
            static_cast<uint32_t>(tiles[tile].span_count)};
  }

  constexpr KeySegment KeptSpanAt(uint32_t index, int& hidden) const {
    const KeptSpan kept = kept_spans[index];
    hidden = kept.hidden;
    return spans[kept.index];
  }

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
