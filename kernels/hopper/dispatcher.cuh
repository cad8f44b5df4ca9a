// The warp that claims work and loads its queries.
//
// From a claim to the queries' arrival are four trips to memory, one after the other. So they have
// a warp of their own, which starts on them while the last tiles of the work before are being
// loaded.
#pragma once

#include "kernels/hopper/shared.cuh"
#include "kernels/hopper/state.cuh"

namespace ringattn::kernels::hopper {

template <TileShape kShape>
class Dispatcher {
 public:
  __device__ Dispatcher(const Arguments& arguments, Shared<kShape>& shared)
      : arguments_(arguments), step_(arguments.step), shared_(shared) {}

  __device__ void Run() {
    if (Lane() == 0) PrefetchMap(arguments_.q);
    const int items = step_.tile_count * step_.heads;
    for (int item = Claim(items); item < items; item = Claim(items)) {
      // Within a section of heads, the tiles with most keys go first.
      const int section_items = step_.tile_count * arguments_.heads_per_section;
      const int first_head = item / section_items * arguments_.heads_per_section;
      const int heads = min(arguments_.heads_per_section, step_.heads - first_head);
      const int within = item % section_items;
      const int head = first_head + within % heads;
      Dispatch(step_.tiles[within / heads], arguments_.backwards ? step_.heads - 1 - head : head);
      shared_.keys_wanted.Wait(work_.slot);
      work_.Advance();
    }
    Announce({.kv_head = -1});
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
    if (Cluster::Rank() == 1) {
      if (Lane() == 0) shared_.item_full[work_.slot].ArriveAndExpect(sizeof(int));
      __syncwarp();
      shared_.item_full[work_.slot].Wait(work_.lap);
      item = shared_.items[work_.slot];
    } else if (Lane() == 0) {
      item = atomicInc(arguments_.next_item, items + gridDim.x / Cluster::Size() - 1);
      if (Cluster::Size() > 1) {
        shared_.item_full[work_.slot].SendTo(1, &shared_.items[work_.slot], item);
      }
    }
    return Uniform(item);
  }

  __device__ void Announce(const KeyWork& keys) {
    if (Lane() == 0) {
      shared_.key_work = keys;
      shared_.keys_known.Arrive();
    }
    __syncwarp();
  }

  __device__ void Dispatch(const Tile& tile, int head) {
    const int64_t state =
        (int64_t{tile.slot} * step_.heads + head) * Cluster::Size() + Cluster::Rank();
    const Work work{.queries = tile.queries.From(Cluster::Rank() * kShape.rows()),
                    .head = head,
                    .state = step_.states + state * kShape.state_floats(),
                    .resume = tile.resume,
                    .finish = tile.finish};
    const auto box = [&](int panel) {
      return Box{work.queries.row, head, panel * Shared<kShape>::QTile::kPanelColumns};
    };
    if (Lane() == 0 && work.resume) CarriedState<kShape>::Prefetch(work);
    if (Lane() == 0 && !kShape.q_in_registers) {  // The last queries are still in the way.
#pragma unroll
      for (int panel = 0; panel < shared_.q.kPanels; ++panel) PrefetchBox(arguments_.q, box(panel));
    }
    // Queries that see nothing get one tile of no keys, from outside the tensor.
    Announce({.kv_head = step_.KvHead(head),
              .query_position = work.queries.position,
              .span = tile.span_count > 0 ? step_.spans[tile.first_span]
                                          : KeySegment{-kShape.keys, 0, 0},
              .next_span = tile.first_span + 1,
              .spans_left = tile.span_count - 1});

    shared_.q_empty.Wait(work_.slot ^ 1);
    if (Lane() == 0) {
      shared_.work[work_.slot] = work;
      shared_.q_full.ArriveAndExpect(sizeof shared_.q);
#pragma unroll
      for (int panel = 0; panel < shared_.q.kPanels; ++panel) {
        LoadBox(shared_.q.panels[panel], arguments_.q, box(panel), shared_.q_full);
      }
    }
    __syncwarp();
  }

  const Arguments& arguments_;
  const cuda::StepArguments& step_;
  Shared<kShape>& shared_;
  Cursor<2> work_;  // Its slot is also the parity of the barriers that turn once for each work.
};

}  // namespace ringattn::kernels::hopper
