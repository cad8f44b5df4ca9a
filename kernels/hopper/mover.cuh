// The warp that moves states and outputs between shared and global memory.
//
// All blocks reach the end of a work together, so consumers that moved their own results at that
// moment would stall. With TileShape::stages_state, they move behind the main loop instead.
#pragma once

#include "kernels/hopper/shared.cuh"

namespace ringattn::kernels::hopper {

// A consumer warp's 16 rows of output, which take the place of its part of the staged state.
template <TileShape kShape>
struct StagedOutput {
  using Tile = SharedTile<16, kShape.v_head_size>;

  // TMA cannot stop at a segment's end, so a warp with fewer queries writes its own output.
  __device__ static bool Takes(const cuda::StepArguments& step, const Work& work, int warp) {
    return step.out_dtype != DType::kF32 && 16 * (warp + 1) <= work.queries.length;
  }

  __device__ static Tile& Of(Shared<kShape>& shared, int warp) {
    static_assert(sizeof shared.staged.accumulators[0] >= sizeof(Tile));
    static_assert(sizeof shared.staged.accumulators[0] % alignof(Tile) == 0);
    static_assert(offsetof(Shared<kShape>, staged) % alignof(Tile) == 0);
    return reinterpret_cast<Tile&>(shared.staged.accumulators[warp]);
  }
};

template <TileShape kShape>
class Mover {
 public:
  __device__ Mover(const Arguments& arguments, Shared<kShape>& shared)
      : arguments_(arguments), shared_(shared) {}

  __device__ void Run() {
    constexpr int kBytes = sizeof shared_.staged;
    for (Cursor<Shared<kShape>::kWorks> next;; next.Advance()) {
      shared_.work_known[next.slot].Wait(next.lap);
      const Work& work = shared_.work[next.slot];
      if (Uniform(work.head) < 0) return;
      if (Lane() == 0) {
        shared_.state_loaded.ArriveAndExpect(work.resume ? kBytes : 0);
        if (work.resume) LoadBytes(&shared_.staged, work.state, kBytes, shared_.state_loaded);
      }
      __syncwarp();
      shared_.state_used.Wait(next.slot % 2);
      if (Lane() == 0)
        work.finish ? StoreOutput(work) : StoreBytes(work.state, &shared_.staged, kBytes);
      __syncwarp();
    }
  }

 private:
  __device__ void StoreOutput(const Work& work) {
    if constexpr (kShape.stages_output()) {
      using Output = StagedOutput<kShape>;
#pragma unroll 1
      for (int warp = 0; warp < kShape.warps() && Output::Takes(arguments_.step, work, warp);
           ++warp) {
        const auto& tile = Output::Of(shared_, warp);
#pragma unroll
        for (int panel = 0; panel < tile.kPanels; ++panel) {
          const Box box{work.queries.row + 16 * warp, work.head, panel * tile.kPanelColumns};
          StoreBox(arguments_.out, box, tile.panels[panel]);
        }
      }
      AwaitBoxesRead();
    }
  }

  const Arguments& arguments_;
  Shared<kShape>& shared_;
};

}  // namespace ringattn::kernels::hopper
