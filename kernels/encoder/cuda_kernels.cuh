// The encoder's kernels. All are bound by memory, so they move 16 bytes a thread wherever the sizes
// allow: each takes a Pack of that size, or of one element.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/arithmetic.h"
#include "kernels/encoder/ops.h"

namespace ringattn::kernels::encoder_cuda {

inline constexpr int kThreads = 128;
inline constexpr int kWarps = kThreads / 32;

// N neighbouring elements, which are loaded or stored together.
template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
  using Element = T;
  static constexpr int kSize = N;
  T values[N];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

template <typename P>
using Floats = Pack<float, P::kSize>;

template <typename P>
__device__ Floats<P> Load(const void* tensor, int64_t pack) {
  const P stored = static_cast<const P*>(tensor)[pack];
  Floats<P> wide;
  for (int i = 0; i < P::kSize; ++i) wide[i] = static_cast<float>(stored.values[i]);
  return wide;
}

template <typename P>
__device__ void Store(const Floats<P>& wide, void* tensor, int64_t pack) {
  P stored;
  for (int i = 0; i < P::kSize; ++i) stored.values[i] = static_cast<typename P::Element>(wide[i]);
  static_cast<P*>(tensor)[pack] = stored;
}

template <int N>
__device__ void operator+=(Pack<float, N>& to, const Pack<float, N>& from) {
  for (int i = 0; i < N; ++i) to[i] += from[i];
}

template <int N>
__device__ void operator*=(Pack<float, N>& to, const Pack<float, N>& from) {
  for (int i = 0; i < N; ++i) to[i] *= from[i];
}

// The sum over each run of `lanes` lanes, a power of two. The whole warp calls it.
__device__ inline float SumOverLanes(float value, int lanes = 32) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(~0U, value, distance);
  }
  return value;
}

__device__ inline int64_t ThreadIndex() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// A warp takes a row.
template <typename P>
__global__ void EmbedKernel(EmbedArgs args) {
  const int64_t row = ThreadIndex() / 32;
  if (row >= args.rows) return;
  const int64_t packs = args.width / P::kSize;
  const int64_t type = args.type_ids == nullptr ? 0 : args.type_ids[row];
  for (int pack = threadIdx.x % 32; pack < packs; pack += 32) {
    Floats<P> sum = Load<P>(args.words, args.ids[row] * packs + pack);
    if (args.types != nullptr) sum += Load<P>(args.types, type * packs + pack);
    if (args.positions != nullptr) {
      sum += Load<P>(args.positions, args.position_ids[row] * packs + pack);
    }
    Store<P>(sum, args.out, row * packs + pack);
  }
}

// A warp takes a row, and passes over it for the mean, the variance and the result. The first 1,024
// 16-bit values stay in registers, and the rest of a wider row comes from the cache. A lane writes
// only the packs that it has read, so outputs may be inputs.
template <typename P, bool kAdds>
__global__ void NormKernel(NormArgs args) {
  constexpr int kHeld = 4;
  const int64_t row = ThreadIndex() / 32;
  if (row >= args.rows) return;
  const int lane = threadIdx.x % 32;
  const int packs = args.width / P::kSize;
  const int64_t first = row * packs;
  const auto read = [&](int pack) {
    Floats<P> x = Load<P>(args.in, first + pack);
    if (kAdds) x += Load<P>(args.residual, first + pack);
    return x;
  };

  // Reading the last pack again, instead of branching, lets all the loads be in flight at once.
  Floats<P> held[kHeld];
#pragma unroll
  for (int j = 0; j < kHeld; ++j) held[j] = read(min(lane + 32 * j, packs - 1));
  const auto for_each_pack = [&](auto visit) {
#pragma unroll
    for (int j = 0; j < kHeld; ++j) {
      if (lane + 32 * j < packs) visit(lane + 32 * j, held[j]);
    }
#pragma unroll 1
    for (int pack = lane + 32 * kHeld; pack < packs; pack += 32) visit(pack, read(pack));
  };

  float mean = 0;
  if (args.kind == NormKind::kLayer) {
    for_each_pack([&](int, const Floats<P>& x) {
      for (int i = 0; i < P::kSize; ++i) mean += x[i];
    });
    mean = SumOverLanes(mean) / args.width;
  }
  float squares = 0;
  for_each_pack([&](int, const Floats<P>& x) {
    for (int i = 0; i < P::kSize; ++i) squares += (x[i] - mean) * (x[i] - mean);
  });
  const float scale = rsqrtf(SumOverLanes(squares) / args.width + args.epsilon);

  for_each_pack([&](int pack, const Floats<P>& x) {
    Floats<P> out = Load<P>(args.weight, pack);
    for (int i = 0; i < P::kSize; ++i) out[i] *= (x[i] - mean) * scale;
    if (args.bias != nullptr) out += Load<P>(args.bias, pack);
    if (kAdds && args.sum != nullptr) Store<P>(x, args.sum, first + pack);
    Store<P>(out, args.out, first + pack);
  });
}

template <int N>
__device__ void Activate(Activation activation, Pack<float, N>& values) {
  const auto apply = [&](auto function) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = function(values[i]);
  };
  switch (activation) {
    case Activation::kGelu:
      apply([](float x) { return 0.5F * x * (1 + erff(x * 0.70710678F)); });
      break;
    case Activation::kGeluTanh:
      apply([](float x) {
        return 0.5F * x * (1 + tanhf(0.79788456F * (x + 0.044715F * x * x * x)));
      });
      break;
    case Activation::kRelu:
      apply([](float x) { return x < 0 ? 0 : x; });  // Unlike fmaxf, this keeps a NaN.
      break;
    case Activation::kSilu:
      // The quick division is good to 2 ulp, and gives 0 where the divisor is huge.
      apply([](float x) { return __fdividef(x, 1 + expf(-x)); });
      break;
  }
}

// A thread takes a pack.
template <typename P>
__global__ void ActivateKernel(Activation activation, void* values, int64_t packs) {
  const int64_t index = ThreadIndex();
  if (index >= packs) return;
  Floats<P> x = Load<P>(values, index);
  Activate(activation, x);
  Store<P>(x, values, index);
}

// A thread takes a pack of the output.
template <typename P>
__global__ void GateKernel(GateArgs args) {
  const int64_t index = ThreadIndex();
  const int64_t packs = args.width / P::kSize;
  const int64_t row = index / packs;
  if (row >= args.rows) return;
  Floats<P> gate = Load<P>(args.in, index + row * packs);
  const Floats<P> value = Load<P>(args.in, index + (row + 1) * packs);
  Activate(args.activation, gate);
  gate *= value;
  Store<P>(gate, args.out, index);
}

// A thread takes one angle.
static __global__ void AnglesKernel(const __grid_constant__ AngleArgs args) {
  const int64_t row = ThreadIndex() / args.pairs;
  const int pair = ThreadIndex() % args.pairs;
  if (row >= args.rows) return;
  float sine;
  float cosine;
  sincosf(static_cast<float>(args.positions[row]) * args.frequencies[pair], &sine, &cosine);
  float* out = args.out + row * 2 * args.pairs + pair;
  out[0] = args.amplitude * cosine;
  out[args.pairs] = args.amplitude * sine;
}

// `lanes` neighbouring lanes take a head, and each holds matching packs of its two halves. `lanes`
// is a power of two: at least the packs in half a head, or else 32.
template <typename P>
__global__ void RotateKernel(RotateArgs args, int lanes) {
  constexpr int kHeld = CeilDiv(kMaxHeadSize / 2, 32 * P::kSize);
  const int half = args.head_size / 2 / P::kSize;
  const int heads = args.heads + args.kv_heads;
  const int64_t index = ThreadIndex() >> (__ffs(lanes) - 1);
  const int64_t row = index / heads;
  const int head = index - row * heads;
  const int64_t first = (row * (heads + args.kv_heads) + head) * 2 * half;
  // A lane with no pack stays, since the whole warp takes part in the sum.
  const auto for_each_pack = [&](auto visit) {
#pragma unroll
    for (int j = 0; j < kHeld; ++j) {
      const int pack = (threadIdx.x & (lanes - 1)) + 32 * j;
      if (row < args.rows && pack < half) visit(j, pack);
    }
  };

  Floats<P> low[kHeld];
  Floats<P> high[kHeld];
  Floats<P> cosine[kHeld];
  Floats<P> sine[kHeld];
  float squares = 0;
  for_each_pack([&](int j, int pack) {
    low[j] = Load<P>(args.qkv, first + pack);
    high[j] = Load<P>(args.qkv, first + half + pack);
    cosine[j] = Load<Floats<P>>(args.angles, row * 2 * half + pack);
    sine[j] = Load<Floats<P>>(args.angles, row * 2 * half + half + pack);
    for (int i = 0; i < P::kSize; ++i) squares += low[j][i] * low[j][i] + high[j][i] * high[j][i];
  });

  float scale = 1;
  if (args.norm_weights != nullptr) {
    scale = rsqrtf(SumOverLanes(squares, lanes) / args.head_size + args.epsilon);
  }
  for_each_pack([&](int j, int pack) {
    if (args.norm_weights != nullptr) {
      const int weights = head < args.heads ? 0 : 2 * half;
      low[j] *= Load<P>(args.norm_weights, weights + pack);
      high[j] *= Load<P>(args.norm_weights, weights + half + pack);
    }
    for (int i = 0; i < P::kSize; ++i) {
      const float x = low[j][i] * scale;
      const float y = high[j][i] * scale;
      low[j][i] = x * cosine[j][i] - y * sine[j][i];
      high[j][i] = y * cosine[j][i] + x * sine[j][i];
    }
    Store<P>(low[j], args.qkv, first + pack);
    Store<P>(high[j], args.qkv, first + half + pack);
  });
}

// A block takes kThreads columns of one range.
template <typename T>
__global__ void ReduceRowsKernel(ReduceArgs args) {
  const int column = blockIdx.y * kThreads + threadIdx.x;
  if (column >= args.width) return;
  const RowRange range = args.ranges[blockIdx.x];
  const T* in = static_cast<const T*>(args.in) + range.first * args.width + column;
  const bool largest = args.reduction == Reduction::kMax;
  const bool weighted = args.reduction == Reduction::kWeightedSum;
  float total = largest ? -INFINITY : 0;
#pragma unroll 16
  for (int row = 0; row < range.count; ++row) {
    const float x = static_cast<float>(in[int64_t{row} * args.width]);
    if (largest) {
      total = x > total || isnan(x) ? x : total;
    } else {
      total += weighted ? static_cast<float>(range.weight + row) * x : x;
    }
  }
  args.out[int64_t{blockIdx.x} * args.width + column] = total;
}

}  // namespace ringattn::kernels::encoder_cuda
