// What the warps of a block hand to each other, and the barriers that pace them.
#pragma once

#include "kernels/hopper/variant.h"
#include "kernels/hopper/wgmma.cuh"

namespace ringattn::kernels::hopper {

// One block's queries, for one head, against up to about kLongestSum keys.
struct Work {
  QuerySegment queries;  // The length may be 0 or less in a cluster's second block.
  int head;              // -1: there is no more work.
  float* state;
  bool resume;
  bool finish;
};

// The same work, as the producer needs it.
struct KeyWork {
  int kv_head;  // -1: there is no more work.
  int query_position;
  KeySegment span;
  int hidden;          // As a KeptSpan's.
  uint32_t next_span;  // For SpanAt.
  int spans_left;
};

template <TileShape kShape>
__device__ inline KeySegment SpanAt(const cuda::StepArguments& step, uint32_t index, int& hidden) {
  return kShape.sparse ? step.KeptSpanAt(index, hidden) : step.spans[index];
}

__device__ inline int ConsumerWarp() { return static_cast<int>(threadIdx.x - kWarpgroup) / 32; }

// For a consumer, counted from the block's first query: its warp's first, and its own two.
__device__ inline int WarpQuery() { return ConsumerWarp() * 16; }
__device__ inline int ThreadQuery(int half) { return WarpQuery() + Lane() / 4 + 8 * half; }

struct alignas(8) KeyTile {
  int position;
  uint16_t keys;
  bool last;   // Of this work.
  bool whole;  // It is full, and all of the block's queries see all of it.
};

// A place in a circular buffer, and the parity of the lap.
template <int kSlots>
struct Cursor {
  int slot = 0;
  uint32_t lap = 0;

  __device__ void Advance() {
    if (++slot == kSlots) {
      slot = 0;
      lap ^= 1;
    }
  }
};

// What a block's queries carry from one work to their next, in the order of the registers.
template <TileShape kShape>
struct State {
  static constexpr int kVectors = kShape.v_head_size / 8;

  float4 accumulators[kShape.warps()][kVectors][32];
  float4 statistics[kShape.warps()][8];  // The references and the sums of a thread's two rows.
};

template <TileShape kShape>
struct Shared {
  // In 8 bits, a pair of values counts as one column. V is transposed, and has a further group of 8
  // rows: the boosts, and zeros.
  static constexpr int kKColumns = kShape.quantized ? kShape.head_size / 2 : kShape.head_size;
  using QTile = SharedTile<kShape.rows(), kKColumns>;
  using KTile = SharedTile<kShape.keys, kKColumns>;
  using VTile =
      std::conditional_t<kShape.quantized, SharedTile<kShape.v_rows() + 8, kShape.keys / 2>,
                         SharedTile<kShape.v_rows(), kShape.v_head_size>>;
  static constexpr int kStages = kShape.stages;
  // One is being stored, one is running and one is arriving. A power of 2 is cheaper than 3.
  static constexpr int kWorks = 4;

  QTile q;
  KTile k[kStages];
  VTile v[kStages];
  std::conditional_t<kShape.stages_state, State<kShape>, char> staged;
  RunScales run_scales[kShape.quantized ? kStages : 1][4];  // These two are published with K.
  KeyTile key_tiles[kStages];
  Work work[kWorks];  // Published with Q.
  int items[2];       // From the cluster's first block.
  KeyWork key_work;

  Barrier keys_known, keys_wanted;  // `key_work` is written, and it is time for the next.
  Barrier q_full, q_empty;
  Barrier k_full[kStages], k_empty[kStages];
  Barrier v_full[kStages], v_empty[kStages];
  Barrier v_landed[kStages];  // For a partial tile, which the producer must trim.
  Barrier item_full[2];
  Barrier work_known[kWorks];  // For the mover, which may be more than one Q behind.
  Barrier state_loaded, state_used;

  uint8_t hidden[kStages];  // In a sparse shape, that of each key tile's KeptSpan.

  // For a whole warp.
  __device__ void InitBarriers() {
    constexpr int kWarps = kShape.warps();
    const int i = Lane();
    if (i == 0) {
      keys_known.Init(1);
      keys_wanted.Init(1);
      q_full.Init(1);
      q_empty.Init(kWarps);
      state_loaded.Init(1);
      state_used.Init(kWarps);
    }
    if (i < kStages) {
      k_full[i].Init(1);
      v_full[i].Init(1);
      v_landed[i].Init(1);
      k_empty[i].Init(kWarps * Cluster::Size());
      v_empty[i].Init(kWarps * Cluster::Size());
    }
    if (i < 2) item_full[i].Init(1);
    if (i < kWorks) work_known[i].Init(1);
    Barrier::PublishInits();
  }
};

}  // namespace ringattn::kernels::hopper
