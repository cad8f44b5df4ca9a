// A consumer's main loop in 16 bits.
#pragma once

#include "kernels/hopper/consumer.cuh"

namespace ringattn::kernels::hopper {

template <typename T, TileShape kShape, bool kAdjusted>
class ExactLoop : public Consumer<ExactLoop<T, kShape, kAdjusted>, kShape, kAdjusted> {
  using Base = Consumer<ExactLoop, kShape, kAdjusted>;
  using Base::far_bias_, Base::out_, Base::shared_, Base::softmax_, Base::step_, Base::work_;

 public:
  using Base::Base;

  // Every warpgroup has one turn between each two tiles of keys, whether it needs it or not.
  __device__ void Run() {
    if (!Base::TakeWork()) return;
    Base::ClearSums();
    for (;; turn_.Skip()) {
      IsIdle() ? PassOver() : Attend();
      if (!kShape.passes_over || !Base::HasWork()) return;
    }
  }

  __device__ void Normalize(const Work& /*work*/, int half, float inverse, float& /*lse*/) {
#pragma unroll
    for (int i = 0; i < kShape.v_head_size / 2; ++i) {
      if (cuda::RowOf(i) == half) out_[i] *= inverse;
    }
  }

  __device__ void Write(const Work& work) { Base::template WriteOutput<T>(work); }

 private:
  static constexpr int kKeySteps = kShape.keys / 16;
  static_assert(kShape.keys % 16 == 0);
  static constexpr bool kWeighsLate = kShape.weighs_late && !kAdjusted;

  __device__ bool IsIdle() const { return kShape.passes_over && !Base::HasQueries(); }

  // Each turn issues this tile's Q.K and the previous tile's P.V. The softmax of this tile then
  // starts beside that P.V, and runs beside the other warpgroups' turns. The turns do not pause
  // between two works: one's first Q.K goes with the last P.V of the one before. It goes on until
  // it has taken an idle work, or there is none.
  __device__ void Attend() {
    BeginWork();
    MultiplyKeys();
    AwaitScores<0>(/*first=*/true);
    Weigh();
    bool more = AwaitMoreKeys();
    FinishWeights();

    for (;;) {
      while (more) {
        TakeTurn();
        AwaitScores<1>(/*first=*/false);
        Weigh();
        more = AwaitMoreKeys();
        AwaitValues();
        FinishWeights();
        cuda::Softmax::Rescale(decay_, out_);
        Pin(out_);
      }
      if (!Base::TakeWork() || IsIdle()) break;

      const cuda::Softmax ended = softmax_;
      BeginWork();
      TakeTurn();
      AwaitScores<1>(/*first=*/true);
      Weigh();
      more = AwaitMoreKeys();
      AwaitValues();
      FinishWeights();
      Base::Complete(work_ - 1, ended);
    }

    MultiplyValues();
    AwaitValues();
    Base::Complete(work_ - 1, softmax_);
  }

  // Frees each of a work's tiles as it arrives, and takes the next work.
  __device__ void PassOver() {
    Base::ReleaseQueries();
    for (;; turn_.Skip()) {
      AwaitKeys();
      ReleaseKeys();
      shared_.v_full[v_stage_.slot].Wait(v_stage_.lap);
      ReleaseValues();
      if (last_) break;
    }
    Base::TakeWork();
    Base::Complete(work_ - 1, {});
  }

  __device__ void BeginWork() {
    tile_ = Base::TileOf(Base::WorkAt(work_));
    softmax_ = {};
    AwaitKeys();
  }

  __device__ void TakeTurn() {
    turn_.Take();
    MultiplyKeys();
    MultiplyValues();
    turn_.Pass();
  }

  __device__ void AwaitKeys() {
    shared_.k_full[k_stage_.slot].Wait(k_stage_.lap);
    const KeyTile keys = shared_.key_tiles[k_stage_.slot];
    tile_.key_position = keys.position;
    tile_.keys = keys.keys;
    if constexpr (kShape.sparse) hidden_ = shared_.hidden[k_stage_.slot];
    whole_ = __all_sync(~0U, keys.whole);
    last_ = __any_sync(~0U, keys.last);  // Votes show the compiler that branches are uniform.
  }

  __device__ bool AwaitMoreKeys() {
    if (last_) return false;
    AwaitKeys();
    return true;
  }

  __device__ void MultiplyKeys() {
    BeginProducts();
    Base::template MultiplyKeys<T>(k_stage_.slot, scores_);
    CommitProducts();
  }

  template <int kPending>
  __device__ void AwaitScores(bool first) {
    AwaitProducts<kPending>(scores_);
    if (Base::kQInRegisters ? first : last_) Base::ReleaseQueries();
    ReleaseKeys();
  }

  __device__ void ReleaseKeys() {
    Base::Release(shared_.k_empty[k_stage_.slot]);
    k_stage_.Advance();
  }

  __device__ void MultiplyValues() {
    using VTile = typename Shared<kShape>::VTile;
    const uint32_t v = shared_.v[v_stage_.slot].Origin();
    shared_.v_full[v_stage_.slot].Wait(v_stage_.lap);
    BeginProducts();
#pragma unroll
    for (int i = 0; i < kKeySteps; ++i) {
      Wgmma<T, kShape.v_head_size>::template Issue<true, true>(
          out_, weights_[i], VTile::Descriptor(v + VTile::RowOffset(16 * i)));
    }
    CommitProducts();
  }

  __device__ void AwaitValues() {
    AwaitProducts<0>(out_);
    ReleaseValues();
  }

  __device__ void ReleaseValues() {
    Base::Release(shared_.v_empty[v_stage_.slot]);
    v_stage_.Advance();
  }

  __device__ void Weigh() {
    const auto weigh = [&](cuda::Affine affine) {
      if (!whole_) Base::ApplyMasks(tile_, hidden_, scores_);
      softmax_.FollowScores(affine, scores_, decay_);
      if (!kWeighsLate) softmax_.Exponentiate(affine, scores_);
    };
    // Each path has its own softmax. Joining them sooner makes ptxas copy every score on both.
    if (kAdjusted && cuda::IsNear(far_bias_, tile_)) {
      weigh(cuda::Adjust(step_.scoring, tile_, scores_));
    } else {
      weigh(cuda::Plain<kAdjusted>(step_.scoring, far_bias_, tile_));
    }
    Pin(scores_);
  }

  // For the next P.V.
  __device__ void FinishWeights() {
    if (kWeighsLate)
      softmax_.Exponentiate(cuda::Plain<false>(step_.scoring, far_bias_, tile_), scores_);
#pragma unroll
    for (int i = 0; i < 4 * kKeySteps; ++i) {
      weights_[i / 4][i % 4] = cuda::PackPair<T>(scores_[2 * i], scores_[2 * i + 1]);
    }
    Pin(weights_);
  }

  const Turn<kShape.consumers> turn_{Base::warpgroup_};
  Cursor<kShape.stages> k_stage_, v_stage_;
  cuda::ScoreTile tile_;
  int hidden_ = 0;
  bool whole_;
  bool last_;
  float decay_[2];
  float scores_[kShape.keys / 2];
  uint32_t weights_[kKeySteps][4];
};

}  // namespace ringattn::kernels::hopper
