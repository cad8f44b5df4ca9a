// The fp32 state that a block's queries carry from one step to the next.
//
// It is stored in register order, 16 bytes a thread: first the statistics, then the accumulator.
// All blocks reach the end of a tile together, so moving the accumulator at that moment stalls
// them. With TileShape::stages_state, a spare warp moves it through shared memory behind the main
// loop, and consumers add the earlier steps' part last.
#pragma once

#include "kernels/cuda/scoring.cuh"
#include "kernels/hopper/shared.cuh"

namespace ringattn::kernels::hopper {

template <TileShape kShape>
class CarriedState {
 public:
  using Accumulator = float[kShape.v_head_size / 2];

  // Fetches into L2 what Begin will read.
  __device__ static void Prefetch(const Work& work) {
    PrefetchToL2(work.state, (kShape.stages_state ? 1 : 1 + kVectors) * kThreads * sizeof(float4));
  }

  // The spare warp's whole job.
  __device__ static void RunMover(Shared<kShape>& shared) {
    constexpr int kBytes = sizeof shared.staged_state;
    for (uint32_t parity = 0;; parity ^= 1) {
      shared.q_full.Wait(parity);
      const Work work = shared.work[parity];
      if (Uniform(work.head) < 0) return;
      if (Lane() == 0) {
        shared.q_empty.Arrive();
        shared.state_loaded.ArriveAndExpect(work.resume ? kBytes : 0);
        if (work.resume) LoadBytes(shared.staged_state, Stored(work), kBytes, shared.state_loaded);
      }
      __syncwarp();
      shared.state_used.Wait(parity);
      if (Lane() == 0 && !work.finish) StoreBytes(Stored(work), shared.staged_state, kBytes);
      __syncwarp();
    }
  }

  __device__ void Begin(const Work& work, Shared<kShape>& shared, cuda::Softmax& softmax,
                        Accumulator& out) {
    softmax = {};
#pragma unroll
    for (float& value : out) value = 0;
    if (work.resume) {
      const float4 statistics = __ldcs(Statistics(work) + Thread());
      softmax = {{statistics.x, statistics.y}, {statistics.z, statistics.w}};
      if constexpr (!kShape.stages_state) {
#pragma unroll
        for (int i = 0; i < kVectors; ++i) Set(out, i, __ldcs(Stored(work) + Index(i)));
      }
    }
    earlier_ = {softmax.reference[0], softmax.reference[1]};
    if constexpr (kShape.quantized) shared.earlier[Thread()] = earlier_;
  }

  // Leaves `out` complete, and stores the state unless this is the last step.
  __device__ void End(const Work& work, Shared<kShape>& shared, uint32_t parity,
                      const cuda::Softmax& softmax, Accumulator& out) const {
    if constexpr (kShape.stages_state) {
      shared.state_loaded.Wait(parity);
      if (work.resume) AddEarlier(shared, softmax, out);
    }
    if (!work.finish) {
      Statistics(work)[Thread()] = {softmax.reference[0], softmax.reference[1], softmax.sum[0],
                                    softmax.sum[1]};
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        if constexpr (kShape.stages_state) {
          shared.staged_state[Index(i)] = Get(out, i);
        } else {
          __stcs(Stored(work) + Index(i), Get(out, i));
        }
      }
    }
    if constexpr (kShape.stages_state) {
      FenceForAsyncReads();
      __syncwarp();
      if (Lane() == 0) shared.state_used.Arrive();
    }
  }

 private:
  static constexpr int kThreads = kShape.consumers * kWarpgroup;
  static constexpr int kVectors = kShape.v_head_size / 8;
  static_assert((1 + kVectors) * kThreads * 4 == kShape.state_floats());

  __device__ static int Thread() { return static_cast<int>(threadIdx.x) - kWarpgroup; }
  __device__ static int Index(int vector) { return vector * kThreads + Thread(); }
  __device__ static float4* Statistics(const Work& work) {
    return reinterpret_cast<float4*>(work.state);
  }
  __device__ static float4* Stored(const Work& work) { return Statistics(work) + kThreads; }

  __device__ static float4 Get(const Accumulator& out, int i) {
    return {out[4 * i], out[4 * i + 1], out[4 * i + 2], out[4 * i + 3]};
  }
  __device__ static void Set(Accumulator& out, int i, float4 values) {
    out[4 * i] = values.x;
    out[4 * i + 1] = values.y;
    out[4 * i + 2] = values.z;
    out[4 * i + 3] = values.w;
  }

  __device__ void AddEarlier(const Shared<kShape>& shared, const cuda::Softmax& softmax,
                             Accumulator& out) const {
    const float2 earlier = kShape.quantized ? shared.earlier[Thread()] : earlier_;
    const auto decay = [](float then, float now) {
      return then == -INFINITY ? 0 : cuda::FastExp2(then - now);
    };
    const float upper = decay(earlier.x, softmax.reference[0]);
    const float lower = decay(earlier.y, softmax.reference[1]);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 then = shared.staged_state[Index(i)];
      const float4 now = Get(out, i);
      Set(out, i,
          {fmaf(then.x, upper, now.x), fmaf(then.y, upper, now.y), fmaf(then.z, lower, now.z),
           fmaf(then.w, lower, now.w)});
    }
  }

  float2 earlier_;  // The references that the stored accumulator is scaled to.
};

}  // namespace ringattn::kernels::hopper
