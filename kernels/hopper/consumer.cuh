// A warpgroup that attends 64 queries at a time to the keys that the producer loads.
//
// This is what the 16-bit and the 8-bit main loops share: taking work, Q.K, the carried state and
// the results. Each derives from it, and has
//   Attend(work)                       which goes through the work's tiles of keys
//   Store(work, half, inverse, lse)    which writes a query's output
#pragma once

#include "kernels/cuda/scoring.cuh"
#include "kernels/hopper/shared.cuh"
#include "kernels/hopper/state.cuh"

namespace ringattn::kernels::hopper {

template <typename Loop, TileShape kShape, bool kAdjusted>
class Consumer {
 public:
  __device__ Consumer(const cuda::StepArguments& step, Shared<kShape>& shared, int warpgroup)
      : step_(step), shared_(shared), warpgroup_(warpgroup) {}

  __device__ void Run() {
    for (uint32_t parity = 0;; parity ^= 1) {
      shared_.q_full.Wait(parity);
      const Work& work = shared_.work[parity];
      if (Uniform(work.head) < 0) return;
      LoadQueries(work);
      CarriedState<kShape> state;
      state.Begin(work, shared_, softmax_, out_);
      loop().Attend(work);
      state.End(work, shared_, parity, softmax_, out_);
      if (work.finish) Finish(work);
    }
  }

 protected:
  using Memory = Shared<kShape>;
  static constexpr bool kQInRegisters = kShape.q_in_registers && !kAdjusted;

  // With no keys yet.
  __device__ cuda::ScoreTile TileOf(const Work& work) const {
    return {.head = step_.first_head + work.head,
            .query_position = work.queries.position + WarpQuery(),
            .query_index = work.queries.index + WarpQuery(),
            .rows = 16,
            .thread_row = Lane() / 4};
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
#pragma unroll
      for (int i = 0; i < kDepthSteps; ++i) {
        LoadMatrices(q_[i],
                     shared_.q.AddressOf(WarpQuery() + Lane() % 16, 16 * i + Lane() / 16 * 8));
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

  __device__ void Finish(const Work& work) {
    float* const all_lse = step_.operands.lse;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float inverse;
      float lse;
      softmax_.Finish(half, inverse, lse);
      if (ThreadQuery(half) >= work.queries.length) continue;
      const int64_t row = work.queries.row + ThreadQuery(half);
      loop().Store(work, half, inverse, lse);
      if (all_lse != nullptr && Lane() % 4 == 0) all_lse[row * step_.heads + work.head] = lse;
    }
  }

  uint32_t q_[kQInRegisters ? kDepthSteps : 1][4];
};

}  // namespace ringattn::kernels::hopper
