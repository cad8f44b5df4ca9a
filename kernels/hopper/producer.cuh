// The warp that keeps shared memory filled with K and V.
#pragma once

#include "kernels/cuda/scoring.cuh"
#include "kernels/hopper/shared.cuh"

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
    AwaitEarlierKernels();
    for (uint32_t parity = 0;; parity ^= 1) {
      shared_.keys_known.Wait(parity);
      const KeyWork work = shared_.key_work;
      if (Uniform(work.kv_head) < 0) return;
      Feed(work);
    }
  }

 private:
  // The next work is claimed this many tiles before the end. Any sooner would spoil the balance.
  static constexpr int kLead = 3;

  // K runs one tile ahead of V, which is the order in which the 16-bit loop frees them.
  __device__ void Feed(KeyWork work) {
    KeySegment& span = work.span;
    bool asked = false;
    const auto load_k = [&] {
      LoadK(work);
      constexpr int kSpansAhead = kShape.sparse ? kLead - 1 : 0;  // Each is about a tile.
      if (asked || work.spans_left > kSpansAhead || span.length > kLead * kShape.keys) return;
      if (Lane() == 0) shared_.keys_wanted.Arrive();
      asked = true;
    };
    load_k();
    for (bool more = true; more;) {
      const KeySegment previous = span;
      span = {span.row + kShape.keys, span.length - kShape.keys, span.position + kShape.keys};
      if (span.length <= 0 && work.spans_left-- > 0) {
        span = SpanAt<kShape>(step_, work.next_span++, work.hidden);
      }
      more = span.length > 0;
      if (more) load_k();
      LoadV(previous.row, work.kv_head, previous.length);
    }
  }

  // Loads the first tile of the work's span.
  __device__ void LoadK(const KeyWork& work) {
    const KeySegment& span = work.span;
    const int hidden = kShape.sparse ? work.hidden : 0;
    const int slot = k_stage_.slot;
    shared_.k_empty[slot].Wait(k_stage_.lap ^ 1);
    k_stage_.Advance();
    if (Lane() == 0) {
      const cuda::ScoreTile tile = {.query_position = work.query_position,
                                    .rows = kShape.rows(),
                                    .key_position = span.position,
                                    .keys = min(span.length, kShape.keys)};
      if constexpr (kShape.sparse) shared_.hidden[slot] = hidden;
      shared_.key_tiles[slot] = {span.position, static_cast<uint16_t>(tile.keys),
                                 work.spans_left <= 0 && span.length <= kShape.keys,
                                 hidden == 0 && tile.IsWhole(step_.scoring.mask, kShape.keys)};
      const Extra scales = {shared_.run_scales[slot], format().scales_offset(),
                            4 * sizeof(RunScales)};
      LoadForCluster<kShape.keys>(shared_.k[slot], arguments_.k, span.row, work.kv_head, scales,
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
  Cursor<kShape.stages> k_stage_, v_stage_;
  uint32_t landed_laps_ = 0;  // One bit a stage.
};

}  // namespace ringattn::kernels::hopper
