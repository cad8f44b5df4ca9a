// The warp that claims work and keeps shared memory filled.
#pragma once

#include "kernels/hopper/shared.cuh"
#include "kernels/hopper/state.cuh"

namespace ringattn::kernels::hopper {

// The boosts and the scales of a tile that has no keys, and so no page.
static __device__ const uint4 kNoPage[kPageKeys / sizeof(uint4)] = {};

template <TileShape kShape>
class Producer {
 public:
  __device__ Producer(const Arguments& arguments, Shared<kShape>& shared)
      : arguments_(arguments), step_(arguments.step), shared_(shared) {}

  __device__ void Run() {
    if constexpr (kShape.quantized) ClearSpareRows();
    const int items = step_.tile_count * step_.heads;
    for (int item = Claim(items); item < items; item = Claim(items)) {
      // Within a section of heads, the tiles with most keys go first.
      const int section_items = step_.tile_count * arguments_.heads_per_section;
      const int first_head = item / section_items * arguments_.heads_per_section;
      const int heads = min(arguments_.heads_per_section, step_.heads - first_head);
      const int within = item % section_items;
      const int head = first_head + within % heads;
      Feed(step_.tiles[within / heads], arguments_.backwards ? step_.heads - 1 - head : head);
      work_.Advance();
    }
    shared_.q_empty.Wait(work_.slot ^ 1);
    if (Lane() == 0) {
      shared_.work[work_.slot].head = -1;
      shared_.q_full.Arrive();
    }
  }

 private:
  // Work is claimed as blocks come free, so those that start late, behind NCCL's, do less of it.
  // Every cluster's last claim fails, and the last of those wraps the counter round to 0.
  __device__ int Claim(int items) {
    int item = 0;
    if (Lane() == 0 && Cluster::Rank() == 0) {
      item = atomicInc(arguments_.next_item, items + gridDim.x / Cluster::Size() - 1);
      if (Cluster::Size() > 1) {
        shared_.item_full[work_.slot].SendTo(1, &shared_.items[work_.slot], item);
      }
    } else if (Lane() == 0) {
      shared_.item_full[work_.slot].ArriveAndExpect(sizeof(int));
      shared_.item_full[work_.slot].Wait(work_.lap);
      item = shared_.items[work_.slot];
    }
    return Uniform(item);
  }

  // K runs one tile ahead of V, which is the order in which the 16-bit loop frees them.
  __device__ void Feed(const Tile& tile, int head) {
    const int kv_head = step_.KvHead(head);
    const int position = tile.queries.position + Cluster::Rank() * kShape.rows();
    const KeySegment* next = step_.spans + tile.first_span;
    int spans_left = tile.span_count - 1;
    // Queries that see nothing get one tile of no keys, from outside the tensor.
    KeySegment span = spans_left >= 0 ? *next++ : KeySegment{-kShape.keys, 0, 0};
    LoadK(span, position, kv_head, spans_left <= 0);
    LoadQ(tile, head);
    for (bool more = true; more;) {
      const KeySegment previous = span;
      span = {span.row + kShape.keys, span.length - kShape.keys, span.position + kShape.keys};
      if (span.length <= 0 && spans_left-- > 0) span = *next++;
      more = span.length > 0;
      if (more) LoadK(span, position, kv_head, spans_left <= 0);
      LoadV(previous.row, kv_head, previous.length);
    }
  }

  __device__ void LoadQ(const Tile& tile, int head) {
    const int64_t state =
        (int64_t{tile.slot} * step_.heads + head) * Cluster::Size() + Cluster::Rank();
    const Work work{.queries = tile.queries.From(Cluster::Rank() * kShape.rows()),
                    .head = head,
                    .state = step_.states + state * kShape.state_floats(),
                    .resume = tile.resume,
                    .finish = tile.finish};
    if (Lane() == 0 && work.resume) CarriedState<kShape>::Prefetch(work);
    shared_.q_empty.Wait(work_.slot ^ 1);
    if (Lane() == 0) {
      shared_.work[work_.slot] = work;
      shared_.q_full.ArriveAndExpect(sizeof shared_.q);
#pragma unroll
      for (int panel = 0; panel < shared_.q.kPanels; ++panel) {
        LoadBox(shared_.q.panels[panel], arguments_.q,
                {work.queries.row, head, panel * shared_.q.kPanelColumns}, shared_.q_full);
      }
    }
    __syncwarp();
  }

  // Loads the first tile of `span`.
  __device__ void LoadK(const KeySegment& span, int query_position, int head, bool last_span) {
    const int slot = k_stage_.slot;
    shared_.k_empty[slot].Wait(k_stage_.lap ^ 1);
    k_stage_.Advance();
    if (Lane() == 0) {
      const cuda::ScoreTile tile = {.query_position = query_position,
                                    .rows = kShape.rows(),
                                    .key_position = span.position,
                                    .keys = min(span.length, kShape.keys)};
      shared_.key_tiles[slot] = {span.position, static_cast<uint16_t>(tile.keys),
                                 last_span && span.length <= kShape.keys,
                                 tile.IsWhole(step_.scoring.mask, kShape.keys)};
      const Extra scales = {shared_.run_scales[slot], format().scales_offset(),
                            4 * sizeof(RunScales)};
      LoadForCluster<kShape.keys>(shared_.k[slot], arguments_.k, span.row, head, scales,
                                  shared_.k_full[slot]);
    }
    __syncwarp();
  }

  __device__ void LoadV(int row, int head, int keys) {
    const int slot = v_stage_.slot;
    auto& v = shared_.v[slot];
    const bool whole = kShape.quantized || keys >= kShape.keys;  // A page is one sequence's.
    shared_.v_empty[slot].Wait(v_stage_.lap ^ 1);
    v_stage_.Advance();
    if (Lane() == 0) {
      const Extra boosts = {v.panels[0] + kShape.v_rows(), format().boosts_offset(), kPageKeys};
      LoadForCluster<kShape.v_rows()>(v, arguments_.v, row, head, boosts,
                                      whole ? shared_.v_full[slot] : shared_.v_landed[slot]);
    }
    __syncwarp();
    if (whole) return;

    // The other rows may be another sequence's, and a weight of 0 would not stop its NaN.
    shared_.v_landed[slot].Wait(landed_laps_ >> slot & 1);
    landed_laps_ ^= 1U << slot;
#pragma unroll 1
    for (int at = keys + Lane() / 8; at < kShape.keys; at += 4) {
#pragma unroll
      for (int panel = 0; panel < v.kPanels; ++panel) v.panels[panel][at][Lane() % 8] = uint4{};
    }
    FenceForAsyncReads();
    __syncwarp();
    if (Lane() == 0) shared_.v_full[slot].Arrive();
  }

  __device__ void ClearSpareRows() {
    for (auto& v : shared_.v) {
      for (int at = Lane(); at < 8 * 8; at += 32)
        v.panels[0][kShape.v_rows() + at / 8][at % 8] = uint4{};
    }
    FenceForAsyncReads();
    __syncwarp();
  }

  __device__ PageFormat format() const { return {step_.head_size, step_.v_head_size}; }

  // In 8 bits, a small part of the page that comes with a tile.
  struct Extra {
    void* to;
    int offset;
    int bytes;
  };

  template <int kRows, typename Destination>
  __device__ void LoadForCluster(Destination& tile, const CUtensorMap& map, int row, int head,
                                 const Extra& extra, Barrier& barrier) {
    barrier.ArriveAndExpect(tile.kPanels * kRows * tile.kRowBytes +
                            (kShape.quantized ? extra.bytes : 0));
    if constexpr (kShape.quantized) {
      head += row / kPageKeys * arguments_.kv_heads;
      const void* from =
          step_.operands.quantized.pages + int64_t{head} * format().bytes() + extra.offset;
      LoadBytes(extra.to, row < 0 ? kNoPage : from, extra.bytes, barrier);
      row = 0;
    }
    const int skip = Cluster::Rank() * (kRows / 2);
#pragma unroll
    for (int panel = 0; panel < tile.kPanels; ++panel) {
      const Box box{row + skip, head, panel * tile.kPanelColumns};
      if (Cluster::Size() == 1) {
        LoadBox(tile.panels[panel], map, box, barrier);
      } else {
        LoadBoxForPair(tile.panels[panel][skip], map, box, barrier);
      }
    }
  }

  const Arguments& arguments_;
  const cuda::StepArguments& step_;
  Shared<kShape>& shared_;
  Cursor<2> work_;  // Its slot is also the parity of Q's barriers.
  Cursor<kShape.stages> k_stage_, v_stage_;
  uint32_t landed_laps_ = 0;  // One bit a stage.
};

}  // namespace ringattn::kernels::hopper
