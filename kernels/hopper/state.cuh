// The fp32 state that a block's queries carry from one work to their next.
//
// Every work starts from nothing, and joins the earlier state to its own at its end. So the state
// has the whole main loop in which to arrive.
#pragma once

#include "kernels/cuda/scoring.cuh"
#include "kernels/hopper/shared.cuh"

namespace ringattn::kernels::hopper {

// For a consumer warp, whose sums have been joined. `State` is in shared or in global memory.
template <TileShape kShape>
class CarriedState {
 public:
  using Accumulator = float[kShape.v_head_size / 2];
  static_assert(sizeof(State<kShape>) == kShape.state_floats() * sizeof(float));

  __device__ static void Join(const State<kShape>& earlier, cuda::Softmax& softmax,
                              Accumulator& out) {
    const float4 statistics = earlier.statistics[ConsumerWarp()][Lane() / 4];
    const cuda::Softmax then = {{statistics.x, statistics.y}, {statistics.z, statistics.w}};
    float old_share[2];
    float new_share[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float reference = fmaxf(then.reference[row], softmax.reference[row]);
      const auto share = [&](float own) {
        return own == reference ? 1 : cuda::FastExp2(own - reference);
      };
      old_share[row] = share(then.reference[row]);
      new_share[row] = share(softmax.reference[row]);
      softmax.reference[row] = reference;
      softmax.sum[row] = fmaf(then.sum[row], old_share[row], softmax.sum[row] * new_share[row]);
    }
    cuda::Softmax::Rescale(new_share, out);
#pragma unroll
    for (int i = 0; i < State<kShape>::kVectors; ++i) {
      const float4 values = earlier.accumulators[ConsumerWarp()][i][Lane()];
      const auto join = [&](int at, float value) {
        out[4 * i + at] = fmaf(value, old_share[cuda::RowOf(at)], out[4 * i + at]);
      };
      join(0, values.x);
      join(1, values.y);
      join(2, values.z);
      join(3, values.w);
    }
    __syncwarp();  // Other lanes will overwrite what this one has read.
  }

  __device__ static void Store(State<kShape>& state, const cuda::Softmax& softmax,
                               const Accumulator& out) {
    state.statistics[ConsumerWarp()][Lane() / 4] = {softmax.reference[0], softmax.reference[1],
                                                    softmax.sum[0], softmax.sum[1]};
#pragma unroll
    for (int i = 0; i < State<kShape>::kVectors; ++i) {
      state.accumulators[ConsumerWarp()][i][Lane()] = {out[4 * i], out[4 * i + 1], out[4 * i + 2],
                                                       out[4 * i + 3]};
    }
  }
};

}  // namespace ringattn::kernels::hopper
