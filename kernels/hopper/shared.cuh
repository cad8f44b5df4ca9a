// What the warps of a block hand to each other, and the barriers that pace them.
#pragma once

#include "kernels/hopper/variant.h"
#include "kernels/hopper/wgmma.cuh"

namespace ringattn::kernels::hopper {

// One block's queries, for one head.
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
  int next_span;
  int spans_left;
};

// For a consumer, counted from the block's first query: its warp's first, and its own two.
__device__ inline int WarpQuery() { return static_cast<int>(threadIdx.x - kWarpgroup) / 32 * 16; }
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

  QTile q;
  KTile k[kStages];
  VTile v[kStages];
  float4 staged_state[kShape.stages_state ? kShape.rows() * kShape.v_head_size / 4 : 1];
  // In 8 bits, each consumer thread's CarriedState::earlier_, for want of registers.
  float2 earlier[kShape.quantized ? kShape.consumers * kWarpgroup : 2];
  RunScales run_scales[kShape.quantized ? kStages : 1][4];  // These two are published with K.
  KeyTile key_tiles[kStages];
  Work work[2];  // Published with Q. The next arrives while the last is being stored.
  int items[2];  // From the cluster's first block.
  KeyWork key_work;

  Barrier keys_known, keys_wanted;  // `key_work` is written, and it is time for the next.
  Barrier q_full, q_empty;
  Barrier k_full[kStages], k_empty[kStages];
  Barrier v_full[kStages], v_empty[kStages];
  Barrier v_landed[kStages];  // For a partial tile, which the producer must trim.
  Barrier item_full[2];
  Barrier state_loaded, state_used;

  __device__ void InitBarriers() {
    constexpr int kWarps = 4 * kShape.consumers;
    keys_known.Init(1);
    keys_wanted.Init(1);
    q_full.Init(1);
    q_empty.Init(kWarps + kShape.stages_state);
    state_loaded.Init(1);
    state_used.Init(kWarps);
    for (int i = 0; i < kStages; ++i) {
      k_full[i].Init(1);
      v_full[i].Init(1);
      v_landed[i].Init(1);
      k_empty[i].Init(kWarps * Cluster::Size());
      v_empty[i].Init(kWarps * Cluster::Size());
    }
    for (Barrier& barrier : item_full) barrier.Init(1);
    Barrier::PublishInits();
  }
};

}  // namespace ringattn::kernels::hopper
