// A consumer's main loop in 8 bits: Q.K in INT8, and P.V in E4M3.
//
// Those tensor cores keep only about 13 bits of a sum. So each tile's P.V starts from 0, and is
// then added to the fp32 accumulator with its rows' gains. That leaves no registers to overlap a
// warpgroup's own steps, so three warpgroups each take theirs in order, and overlap each other.
#pragma once

#include "kernels/hopper/consumer.cuh"
#include "kernels/hopper/sage_weights.cuh"

namespace ringattn::kernels::hopper {

template <TileShape kShape, bool kAdjusted>
class SageLoop : public Consumer<SageLoop<kShape, kAdjusted>, kShape, kAdjusted> {
  using Base = Consumer<SageLoop, kShape, kAdjusted>;
  using Base::far_bias_, Base::out_, Base::shared_, Base::softmax_, Base::step_, Base::work_;

 public:
  using Base::Base;

  __device__ void Run() {
    Base::ClearSums();
    while (Base::TakeWork()) {
      const Work& work = Base::WorkAt(work_);
      softmax_ = {};
      Base::HasQueries() ? Attend(work) : PassOver();
      Base::Complete(work_, softmax_);
    }
  }

  // Gives back what centring took.
  __device__ void Normalize(const Work& work, int half, float inverse, float& lse) {
    if (inverse != 0) {
      const int64_t first = int64_t{work.queries.sequence} * step_.KvHeads();
      const Centres& centres = step_.operands.quantized.centres[first + step_.KvHead(work.head)];
#pragma unroll
      for (int i = 2 * half; i < kShape.v_head_size / 2; i += 4) {
        const int channel = cuda::KeysInOrder::First() + cuda::KeysInOrder::At(i);
        const float2 pair = __ldg(reinterpret_cast<const float2*>(centres.v + channel));
        out_[i] = fmaf(out_[i], inverse, pair.x);
        out_[i + 1] = fmaf(out_[i + 1], inverse, pair.y);
      }
      if (!IsCapped()) lse = fmaf(ScaleOfQuery(work, half).offset, step_.scoring.scale, lse);
    }
  }

  __device__ void Write(const Work& work) {
    if (step_.out_dtype == DType::kF16) {
      Base::template WriteOutput<__half>(work);
    } else {
      Base::template WriteOutput<__nv_bfloat16>(work);
    }
  }

 private:
  static constexpr int kScores = SageWeights::kScores;
  // A large head's P.V has registers only in two parts. This many channels wait for the second.
  static constexpr int kLaterChannels = kShape.v_head_size > 80 ? 64 : 0;
  static_assert(kShape.keys == kPageKeys);

  __device__ void Attend(const Work& work) {
#pragma unroll
    for (int row = 0; row < 2; ++row) q_scale_[row] = ScaleOfQuery(work, row).scale;
    bool last;
    do {
      shared_.k_full[stage_.slot].Wait(stage_.lap);
      BeginProducts();
      Base::template MultiplyKeys<int8_t>(stage_.slot, scores_);
      CommitProducts();
      AwaitValueTile();
      const KeyTile keys = shared_.key_tiles[stage_.slot];
      const RunScales run = shared_.run_scales[stage_.slot][Lane() % 4];
      last = __any_sync(~0U, keys.last);  // A vote shows the compiler that the loop is uniform.
      Weigh(work, keys, run, last);
      AddValues(run.v);
      stage_.Advance();
    } while (!last);
  }

  // For a warpgroup with no queries.
  __device__ void PassOver() {
    Base::ReleaseQueries();
    bool last;
    do {
      shared_.k_full[stage_.slot].Wait(stage_.lap);
      last = __any_sync(~0U, shared_.key_tiles[stage_.slot].last);
      AwaitValueTile();
      Base::Release(shared_.k_empty[stage_.slot]);
      Base::Release(shared_.v_empty[stage_.slot]);
      stage_.Advance();
    } while (!last);
  }

  // A softmax ignores a query's offset, but a cap does not.
  __device__ bool IsCapped() const { return kAdjusted && step_.scoring.softcap > 0; }

  __device__ QueryScale ScaleOfQuery(const Work& work, int half) const {
    if (ThreadQuery(half) >= work.queries.length) return {};
    const int64_t row = work.queries.row + ThreadQuery(half);
    return step_.operands.quantized.q_scales[row * step_.heads + work.head];
  }

  // Only a tile's first call can block. The others are there because ptxas does not reorder across
  // one: they keep arithmetic in the shadow of the products, and P.V's two parts apart.
  __device__ void AwaitValueTile() { shared_.v_full[stage_.slot].Wait(stage_.lap); }

  __device__ void Weigh(const Work& work, const KeyTile& keys, const RunScales& run, bool last) {
    const cuda::Scoring& scoring = step_.scoring;
    const auto describe = [&] {
      cuda::ScoreTile tile = Base::TileOf(work);
      tile.key_position = keys.position;
      tile.keys = keys.keys;
      return tile;
    };
    const int hidden = kShape.sparse ? shared_.hidden[stage_.slot] : 0;
    const bool near = kAdjusted && cuda::IsNear(far_bias_, describe());
    cuda::Affine affine = cuda::Plain<kAdjusted>(scoring, far_bias_, describe());
    const float steps[2] = {q_scale_[0] * (run.k * affine.factor),
                            q_scale_[1] * (run.k * affine.factor)};
    const bool fine =
        (steps[0] < SageWeights::kCoarsestStep) & (steps[1] < SageWeights::kCoarsestStep);
    const bool simple = !near && __all_sync(~0U, fine & keys.whole);

    AwaitValueTile();
    AwaitProducts<0>(scores_);
    Base::Release(shared_.k_empty[stage_.slot]);
    if (last) Base::ReleaseQueries();

    SageWeights weights;
    if (simple) {
      weights.FromIntegers(scores_, steps, run.log2_boost);
    } else {
      float products[kScores];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float scale = q_scale_[row] * run.k;
        const float offset = IsCapped() ? ScaleOfQuery(work, row).offset : 0;
#pragma unroll
        for (int i = 0; i < kScores; ++i) {
          if (cuda::RowOf(i) != row) continue;
          products[i] = fmaf(static_cast<float>(scores_[i]), scale, offset);
        }
      }
      const cuda::ScoreTile tile = describe();
      if (near) affine = cuda::Adjust<cuda::KeysInPage>(scoring, tile, products);
      Base::template ApplyMasks<cuda::KeysInPage>(tile, hidden, products);
      weights.FromFloats(products, affine.factor, run.log2_boost);
    }
    weights.Pack(weights_);
    if constexpr (kAdjusted) weights.Shift(affine.shift);
    top_[0] = weights.top[0];
    top_[1] = weights.top[1];
  }

  __device__ void AddValues(float v_scale) {
    // After V's last channel come the boosts. So one thread in four gets the sum of a row's
    // weights, and the others 0.
    constexpr int kFirstValues = (kShape.v_head_size - kLaterChannels) / 2;
    float first[kFirstValues + 4];
    MultiplyValues(kLaterChannels, first);
    float gains[2];
    FindGains(gains);
    AwaitProducts<0>(first);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      softmax_.sum[row] = fmaf(first[kFirstValues + 2 * row], gains[row], softmax_.sum[row]);
      gains[row] *= v_scale;
    }
    Accumulate<kFirstValues>(kLaterChannels, first, gains);
    if constexpr (kLaterChannels > 0) {
      AwaitValueTile();
      float later[kLaterChannels / 2];
      MultiplyValues(0, later);
      AwaitProducts<0>(later);
      Accumulate<kLaterChannels / 2>(0, later, gains);
    }
    Base::Release(shared_.v_empty[stage_.slot]);
  }

  template <int N>
  __device__ void MultiplyValues(int first_channel, float (&product)[N]) {
    using VTile = typename Shared<kShape>::VTile;
    const uint32_t v = shared_.v[stage_.slot].Origin() + VTile::RowOffset(first_channel);
    BeginProducts();
    Wgmma<E4m3, 2 * N>::template Issue<false>(product, weights_[0], VTile::Descriptor(v));
#pragma unroll
    for (int i = 1; i < SageWeights::kKeySteps; ++i) {
      Wgmma<E4m3, 2 * N>::template Issue<true>(product, weights_[i],
                                               VTile::Descriptor(v + VTile::ColumnOffset(16 * i)));
    }
    CommitProducts();
  }

  // What this tile's weights are worth against the softmax's reference, which moves only when it
  // has fallen far behind.
  __device__ void FindGains(float (&gains)[2]) {
    constexpr float kMostGain = 256;
#pragma unroll
    for (int row = 0; row < 2; ++row)
      gains[row] = cuda::FastExp2(top_[row] - softmax_.reference[row]);
    if (__any_sync(~0U, (gains[0] > kMostGain) | (gains[1] > kMostGain))) {
      float decay[2] = {1, 1};
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        if (!(gains[row] > kMostGain)) continue;
        decay[row] = cuda::FastExp2(softmax_.reference[row] - top_[row]);
        softmax_.reference[row] = top_[row];
        softmax_.sum[row] *= decay[row];
        gains[row] = 1;
      }
#pragma unroll
      for (int i = 0; i < kShape.v_head_size / 2; ++i) out_[i] *= decay[cuda::RowOf(i)];
    }
#pragma unroll
    for (float& gain : gains) gain *= 1 / kLargestE4m3;
  }

  template <int kCount, int N>
  __device__ void Accumulate(int first_channel, const float (&product)[N],
                             const float (&gains)[2]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float& sum = out_[first_channel / 2 + i];
      sum = fmaf(product[i], gains[cuda::RowOf(i)], sum);
    }
    Pin(out_);
  }

  Cursor<kShape.stages> stage_;
  float q_scale_[2];
  float top_[2];
  int32_t scores_[kScores];
  uint32_t weights_[SageWeights::kKeySteps][4];
};

}  // namespace ringattn::kernels::hopper
