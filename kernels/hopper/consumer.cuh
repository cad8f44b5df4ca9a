// A warpgroup that attends 64 queries at a time to the keys that the producer loads.
//
// This is what the 16-bit and the 8-bit main loops share: taking work, Q.K, the carried state and
// the results. Each derives from it, and has
//   Run()                                  which goes through all the works and their tiles of keys
//   Normalize(work, half, inverse, lse)    which turns a row of the accumulator into its output
//   Write(work)                            which calls WriteOutput with the output's type
#pragma once

#include "kernels/cuda/scoring.cuh"
#include "kernels/hopper/mover.cuh"
#include "kernels/hopper/shared.cuh"
#include "kernels/hopper/state.cuh"

namespace ringattn::kernels::hopper {

template <typename Loop, TileShape kShape, bool kAdjusted>
class Consumer {
 public:
  __device__ Consumer(const cuda::StepArguments& step, Shared<kShape>& shared, int warpgroup)
      : step_(step), shared_(shared), warpgroup_(warpgroup) {}

 protected:
  using Memory = Shared<kShape>;
  static constexpr bool kQInRegisters = kShape.q_in_registers && !kAdjusted;

  // Waits for the next work's queries. False if there is no more.
  __device__ bool TakeWork() {
    shared_.q_full.Wait(++work_ % 2);
    if (!HasWork()) return false;
    LoadQueries(WorkAt(work_));
    return true;
  }

  __device__ const Work& WorkAt(uint32_t index) const {
    return shared_.work[index % Memory::kWorks];
  }

  // Whether the last TakeWork found one, and whether this warpgroup has a part in it.
  __device__ bool HasWork() const { return Uniform(WorkAt(work_).head) >= 0; }
  __device__ bool HasQueries() const {
    return __any_sync(~0U, WarpQuery() / 64 * 64 < WorkAt(work_).queries.length);
  }

  // Ends a work, whose sums are in `out_`, with its state or its output. Then clears `out_`.
  __device__ void Complete(uint32_t index, cuda::Softmax softmax) {
    const Work& work = WorkAt(index);
    softmax.JoinSums();
    State<kShape>& state = AwaitState(index);
    if (__any_sync(~0U, work.resume)) CarriedState<kShape>::Join(state, softmax, out_);
    if (__any_sync(~0U, work.finish)) {
      Finish(work, softmax);
    } else {
      CarriedState<kShape>::Store(state, softmax, out_);
    }
    if constexpr (kShape.stages_state) FenceForAsyncReads();
    __syncwarp();
    if (kShape.stages_state && Lane() == 0) shared_.state_used.Arrive();
    ClearSums();
  }

  __device__ void ClearSums() {
#pragma unroll
    for (int i = 0; i < kShape.v_head_size / 2; ++i) out_[i] = 0;
    Pin(out_);
  }

  template <typename T>
  __device__ void WriteOutput(const Work& work) {
    if constexpr (kShape.stages_output()) {
      using Output = StagedOutput<kShape>;
      if (__any_sync(~0U, Output::Takes(step_, work, ConsumerWarp()))) {
        const auto& tile = Output::Of(shared_, ConsumerWarp());
        const int lane = Here(Lane());
#pragma unroll
        for (int i = 0; i < kShape.v_head_size / 16; ++i) {
          const auto pair = [&](int at) {
            return cuda::PackPair<T>(out_[8 * i + at], out_[8 * i + at + 1]);
          };
          StoreMatrices(tile.MatricesAt(0, 16 * i, lane), {pair(0), pair(2), pair(4), pair(6)});
        }
        return;
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (ThreadQuery(half) >= work.queries.length) continue;
      cuda::StoreRow<T>(step_, work.queries.row + ThreadQuery(half), work.head, half, 1, out_);
    }
  }

  // With no keys yet.
  __device__ cuda::ScoreTile TileOf(const Work& work) const {
    return {.head = step_.first_head + work.head,
            .query_position = work.queries.position + WarpQuery(),
            .query_index = work.queries.index + WarpQuery(),
            .rows = 16,
            .thread_row = Lane() / 4};
  }

  template <typename Keys = cuda::KeysInOrder, int N>
  __device__ void ApplyMasks(const cuda::ScoreTile& tile, int hidden, float (&scores)[N]) const {
    cuda::ApplyMask<Keys>(step_.scoring.mask, tile, scores);
    if constexpr (kShape.sparse) {
      cuda::ApplyBlockMask<Keys>(hidden, warpgroup_, tile, scores);
    }
  }

  __device__ void ReleaseQueries() {
    if (Lane() == 0) shared_.q_empty.Arrive();
  }

  __device__ static void Release(Barrier& empty) {
    if (Lane() < Cluster::Size()) empty.ArriveIn(Lane());
  }

  // Issues Q.K on values of type T.
  template <typename T, typename Scores>
  __device__ void MultiplyKeys(int slot, Scores& scores) {
    const uint32_t k = shared_.k[slot].Origin();
    MultiplyDepth<T, false>(0, k, scores);
#pragma unroll
    for (int i = 1; i < kDepthSteps; ++i) MultiplyDepth<T, true>(i, k, scores);
  }

  const cuda::StepArguments& step_;
  Memory& shared_;
  const int warpgroup_;
  uint32_t work_ = ~0U;  // The index of the last that was taken.
  cuda::FarBias far_bias_ = {};
  cuda::Softmax softmax_;
  float out_[kShape.v_head_size / 2];

 private:
  static constexpr int kDepthSteps = Memory::kKColumns / 16;
  static_assert(Memory::kKColumns % 16 == 0 && kShape.v_head_size % 8 == 0);

  __device__ Loop& loop() { return static_cast<Loop&>(*this); }

  __device__ void LoadQueries(const Work& work) {
    if constexpr (kAdjusted) {
      far_bias_ = cuda::FarBias::Of(step_.scoring, step_.first_head + work.head);
    }
    if constexpr (kQInRegisters) {
      const int lane = Here(Lane());
#pragma unroll
      for (int i = 0; i < kDepthSteps; ++i) {
        LoadMatrices(q_[i], shared_.q.MatricesAt(WarpQuery(), 16 * i, lane));
      }
    }
  }

  template <typename T, bool kAdd, typename Scores>
  __device__ void MultiplyDepth(int i, uint32_t k, Scores& scores) {
    using QTile = typename Memory::QTile;
    using KTile = typename Memory::KTile;
    const uint64_t b = KTile::Descriptor(k + KTile::ColumnOffset(16 * i));
    if constexpr (kQInRegisters) {
      Wgmma<T, kShape.keys>::template Issue<kAdd, false>(scores, q_[i], b);
    } else {
      const uint32_t q = shared_.q.Origin() + QTile::RowOffset(64 * warpgroup_);
      Wgmma<T, kShape.keys>::template Issue<kAdd, false>(
          scores, QTile::Descriptor(q + QTile::ColumnOffset(16 * i)), b);
    }
  }

  __device__ State<kShape>& AwaitState(uint32_t index) {
    if constexpr (kShape.stages_state) {
      shared_.state_loaded.Wait(index % 2);
      return shared_.staged;
    } else {
      return *reinterpret_cast<State<kShape>*>(WorkAt(index).state);
    }
  }

  __device__ void Finish(const Work& work, const cuda::Softmax& softmax) {
    float* const all_lse = step_.operands.lse;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float inverse;
      float lse;
      softmax.Finish(half, inverse, lse);
      loop().Normalize(work, half, inverse, lse);
      if (all_lse != nullptr && Lane() % 4 == 0 && ThreadQuery(half) < work.queries.length) {
        all_lse[int64_t{work.queries.row + ThreadQuery(half)} * step_.heads + work.head] = lse;
      }
    }
    loop().Write(work);
  }

  uint32_t q_[kQInRegisters ? kDepthSteps : 1][4];
};

}  // namespace ringattn::kernels::hopper
