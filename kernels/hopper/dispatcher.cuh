// The warp that finds the next work and loads its queries.
//
// From a claim to the queries' arrival are four trips to memory, one after the other. So they have
// a warp of their own, which starts on them while the last tiles of the work before are being
// loaded.
#pragma once

#include "kernels/hopper/shared.cuh"

namespace ringattn::kernels::hopper {

template <TileShape kShape>
class Dispatcher {
 public:
  __device__ Dispatcher(const Arguments& arguments, Shared<kShape>& shared)
      : arguments_(arguments), step_(arguments.step), shared_(shared) {}

  __device__ void Run() {
    for (int item = NextItem(); item < arguments_.end_item; item = NextItem()) {
      DispatchItem(ItemAt(item));
    }
    AwaitEarlierKernels();
    LetNextKernelStart();
    Announce({.kv_head = -1});
    shared_.q_empty.Wait(Parity() ^ 1);
    if (Lane() == 0) {
      Publish({.head = -1});
      shared_.q_full.Arrive();
    }
  }

 private:
  __device__ int NextItem() {
    const int turn = turns_++;
    return arguments_.first_item + (arguments_.claims != nullptr ? Claim(turn) : Deal(turn));
  }

  // To and fro, so that those who had the longest items of one turn get the shortest of the next.
  __device__ static int Deal(int turn) {
    const int clusters = Cluster::Count();
    return turn * clusters + (turn % 2 == 0 ? Cluster::Index() : clusters - 1 - Cluster::Index());
  }

  // Work is claimed as blocks come free, so those that start late, behind NCCL's, do less of it.
  // Every cluster's last claim fails, and the last of those wraps the counter round to 0.
  __device__ int Claim(int turn) {
    AwaitEarlierKernels();
    Barrier& full = shared_.item_full[turn % 2];
    int item = 0;
    if (Cluster::Rank() == 1) {
      if (Lane() == 0) full.ArriveAndExpect(sizeof(int));
      __syncwarp();
      full.Wait(turn / 2 % 2);
      item = shared_.items[turn % 2];
    } else if (Lane() == 0) {
      const int items = arguments_.end_item - arguments_.first_item;
      item = atomicInc(arguments_.claims, items + Cluster::Count() - 1);
      if (Cluster::Size() > 1) full.SendTo(1, &shared_.items[turn % 2], item);
    }
    return Uniform(item);
  }

  __device__ cuda::KeptItem ItemAt(int index) const {
    if (kShape.sparse) return step_.kept_items[index];
    const Item at = arguments_.order.At(index);
    return step_.WholeItem(at.tile, at.head);
  }

  // In 16 bits, a work ends with the span that brings it to kLongestSum keys. A block mask's spans
  // count as full.
  __device__ void DispatchItem(const cuda::KeptItem& item) {
    const Tile& tile = step_.tiles[item.tile];
    const int head = item.head;
    // The state stays as it is.
    if (kShape.sparse && item.count == 0 && tile.resume && !tile.finish) return;
    const uint32_t end = item.first + item.count;
    uint32_t next = item.first;
    do {
      const uint32_t first = next++;
      // Queries that see nothing get one tile of no keys, from outside the tensor.
      int hidden = 0;
      const KeySegment span =
          first < end ? SpanAt<kShape>(step_, first, hidden) : KeySegment{-kShape.keys, 0, 0};
      if constexpr (kShape.sparse) {
        constexpr uint32_t kMostSpans = kShape.quantized ? ~0U : kLongestSum / kSparseTile;
        next = first + min(end - first, kMostSpans);
      } else {
        for (int keys = span.length; next < end && (kShape.quantized || keys < kLongestSum);
             ++next) {
          keys += step_.spans[next].length;
        }
      }
      const QuerySegment queries = tile.queries.From(Cluster::Rank() * kShape.rows());
      Announce({.kv_head = step_.KvHead(head),
                .query_position = queries.position,
                .span = span,
                .hidden = hidden,
                .next_span = first + 1,
                .spans_left = static_cast<int>(next - first) - 1});
      Dispatch({.queries = queries,
                .head = head,
                .state = StateOf(tile, head),
                .resume = tile.resume || first > item.first,
                .finish = tile.finish && next >= end});
      shared_.keys_wanted.Wait(Parity());
      ++works_;
    } while (next < end);
  }

  // A tile that other steps have no part in has no slot of its own.
  __device__ float* StateOf(const Tile& tile, int head) const {
    if (!tile.resume && tile.finish) {
      return arguments_.block_states + blockIdx.x * kShape.state_floats();
    }
    const int64_t slot =
        (int64_t{tile.slot} * step_.heads + head) * Cluster::Size() + Cluster::Rank();
    return step_.states + slot * kShape.state_floats();
  }

  // Of the barriers that turn once for each work.
  __device__ uint32_t Parity() const { return works_ % 2; }

  __device__ void Announce(const KeyWork& keys) {
    if (Lane() == 0) {
      shared_.key_work = keys;
      shared_.keys_known.Arrive();
    }
    __syncwarp();
  }

  __device__ void Publish(const Work& work) {
    const int slot = works_ % Shared<kShape>::kWorks;
    shared_.work[slot] = work;
    if constexpr (kShape.stages_state) shared_.work_known[slot].Arrive();
  }

  __device__ void Dispatch(const Work& work) {
    const auto box = [&](int panel) {
      return Box{work.queries.row, work.head, panel * Shared<kShape>::QTile::kPanelColumns};
    };
    AwaitEarlierKernels();
    if (Lane() == 0 && work.resume && !kShape.stages_state) {
      PrefetchToL2(work.state, sizeof(State<kShape>));
    }
    if (Lane() == 0 && works_ > 0 && !kShape.q_in_registers) {  // The last queries are in the way.
#pragma unroll
      for (int panel = 0; panel < shared_.q.kPanels; ++panel) PrefetchBox(arguments_.q, box(panel));
    }
    __syncwarp();
    shared_.q_empty.Wait(Parity() ^ 1);
    if (Lane() == 0) {
      Publish(work);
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
  int turns_ = 0;
  uint32_t works_ = 0;
};

}  // namespace ringattn::kernels::hopper
