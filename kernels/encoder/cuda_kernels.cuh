// The encoder's kernels. All are bound by memory, so they move 16 bytes a thread wherever the sizes
// allow: each takes a Pack of that size, or of one element.
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/encoder/packs.cuh"

namespace ringattn::kernels::encoder_cuda {

inline constexpr int kThreads = 128;
inline constexpr int kWarps = kThreads / 32;

__device__ inline int64_t ThreadIndex() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// Every kernel does this before it touches anything but weights.
__device__ inline void TakeTurn() {
  LetNextKernelStart();
  AwaitEarlierKernels();
}

// A warp takes a row.
template <typename P>
__global__ void EmbedKernel(EmbedArgs args) {
  TakeTurn();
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

// One row, shared among kLanes threads: a warp, or the block. Each keeps its first 4 packs in
// registers, and the rest of a wider row comes from the cache. Rows are taken from the last to the
// first, since the kernel before has just written the last, and the next one starts with the first.
template <typename P, int kLanes, bool kAdds>
class SharedRow {
 public:
  __device__ static int64_t Index(int64_t rows) { return rows - 1 - ThreadIndex() / kLanes; }

  __device__ SharedRow(const void* in, const void* residual, int64_t row, int width)
      : in_(in), residual_(residual), row_(row), packs_(width / P::kSize) {
    // Reading the last pack again, instead of branching, lets all the loads be in flight at once.
#pragma unroll
    for (int j = 0; j < kHeld; ++j) held_[j] = Read(min(lane() + kLanes * j, packs_ - 1));
  }

  __device__ int64_t first() const { return row_ * packs_; }

  template <typename Visit>
  __device__ void ForEachPack(Visit visit) const {
#pragma unroll
    for (int j = 0; j < kHeld; ++j) {
      if (lane() + kLanes * j < packs_) visit(lane() + kLanes * j, held_[j]);
    }
#pragma unroll 1
    for (int pack = lane() + kLanes * kHeld; pack < packs_; pack += kLanes) visit(pack, Read(pack));
  }

  __device__ static float Sum(float own) {
    return SumOverLanes(OfEachWarp(SumOverLanes(own)), kRowWarps);
  }
  __device__ static float Max(float own) {
    return MaxOverLanes(OfEachWarp(MaxOverLanes(own)), kRowWarps);
  }

  // Records the scale for a row whose threads have seen these largest magnitudes.
  __device__ float ChooseScale(float largest, const Fp8Rows& out) const {
    const float scale = Fp8Scale(Max(largest));
    if (lane() == 0) out.scales[row_] = scale;
    return scale;
  }

 private:
  static constexpr int kHeld = 4;
  static constexpr int kRowWarps = kLanes / 32;

  __device__ static int lane() { return threadIdx.x % kLanes; }

  // Neighbouring lanes get the values of the row's warps.
  __device__ static float OfEachWarp(float value) {
    if (kRowWarps == 1) return value;
    __shared__ float values[kWarps];
    __syncthreads();
    if (threadIdx.x % 32 == 0) values[threadIdx.x / 32] = value;
    __syncthreads();
    return values[threadIdx.x % kWarps];
  }

  __device__ Floats<P> Read(int pack) const {
    Floats<P> x = Load<P>(in_, first() + pack);
    if (kAdds) x += Load<P>(residual_, first() + pack);
    return x;
  }

  const void* const in_;
  const void* const residual_;
  const int64_t row_;
  const int packs_;
  Floats<P> held_[kHeld];
};

// A short batch would otherwise wait for them after it has summed each row. `weights` may be null.
template <typename P>
__device__ void PrefetchWeights(const void* weights, int count) {
  const int first = threadIdx.x * 128 / sizeof(typename P::Element);
  if (weights == nullptr || first >= count) return;
  asm volatile(
      "prefetch.global.L1 [%0];" ::"l"(static_cast<const typename P::Element*>(weights) + first));
}

// Passes over a row for the mean, the variance and the result. A lane writes only the packs that it
// has read, so outputs may be inputs.
template <typename P, int kLanes, bool kAdds, bool kQuantizes>
__global__ void NormKernel(NormArgs args) {
  PrefetchWeights<P>(args.weight, args.width);
  PrefetchWeights<P>(args.bias, args.width);
  TakeTurn();
  using Row = SharedRow<P, kLanes, kAdds>;
  const int64_t index = Row::Index(args.rows);
  if (index < 0) return;
  const Row row(args.in, args.residual, index, args.width);

  float mean = 0;
  if (args.kind == NormKind::kLayer) {
    row.ForEachPack([&](int, const Floats<P>& x) {
      for (int i = 0; i < P::kSize; ++i) mean += x[i];
    });
    mean = Row::Sum(mean) / args.width;
  }
  float squares = 0;
  row.ForEachPack([&](int, const Floats<P>& x) {
    for (int i = 0; i < P::kSize; ++i) squares += (x[i] - mean) * (x[i] - mean);
  });
  const float scale = rsqrtf(Row::Sum(squares) / args.width + args.epsilon);
  const auto normalized = [&](int pack, const Floats<P>& x) {
    Floats<P> out = Load<P>(args.weight, pack);
    for (int i = 0; i < P::kSize; ++i) out[i] *= (x[i] - mean) * scale;
    if (args.bias != nullptr) out += Load<P>(args.bias, pack);
    return out;
  };

  [[maybe_unused]] float fp8_scale = 1;
  if constexpr (kQuantizes) {
    float largest = 0;
    row.ForEachPack([&](int pack, const Floats<P>& x) {
      largest = fmaxf(largest, LargestMagnitude(normalized(pack, x)));
    });
    fp8_scale = row.ChooseScale(largest, args.quantized);
  }
  row.ForEachPack([&](int pack, const Floats<P>& x) {
    const Floats<P> out = normalized(pack, x);
    if (kAdds && args.sum != nullptr) Store<P>(x, args.sum, row.first() + pack);
    if (args.out != nullptr) Store<P>(out, args.out, row.first() + pack);
    if constexpr (kQuantizes)
      static_cast<Fp8Pack*>(args.quantized.values)[row.first() + pack] = ToFp8(out, fp8_scale);
  });
}

template <typename P, int kLanes>
__global__ void QuantizeKernel(QuantizeArgs args) {
  TakeTurn();
  using Row = SharedRow<P, kLanes, false>;
  const int64_t index = Row::Index(args.rows);
  if (index < 0) return;
  const Row row(args.in, nullptr, index, args.width);
  float largest = 0;
  row.ForEachPack([&](int, const Floats<P>& x) { largest = fmaxf(largest, LargestMagnitude(x)); });
  const float scale = row.ChooseScale(largest, args.out);
  row.ForEachPack([&](int pack, const Floats<P>& x) {
    static_cast<Fp8Pack*>(args.out.values)[row.first() + pack] = ToFp8(x, scale);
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
      apply([](float x) { return Gelu(x); });
      break;
    case Activation::kGeluTanh:
      apply([](float x) {
        return 0.5F * x * (1 + tanhf(0.79788456F * (x + 0.044715F * x * x * x)));
      });
      break;
    case Activation::kRelu:
      apply([](float x) { return Relu(x); });
      break;
    case Activation::kSilu:
      // The quick division is good to 2 ulp, and gives 0 where the divisor is huge.
      apply([](float x) { return __fdividef(x, 1 + expf(-x)); });
      break;
  }
}

struct ActivateArgs {
  Activation activation;
  void* values;
  int64_t packs;
};

// A thread takes a pack.
template <typename P>
__global__ void ActivateKernel(ActivateArgs args) {
  TakeTurn();
  const int64_t index = ThreadIndex();
  if (index >= args.packs) return;
  Floats<P> x = Load<P>(args.values, index);
  Activate(args.activation, x);
  Store<P>(x, args.values, index);
}

// A thread takes a pack of the output.
template <typename P>
__global__ void GateKernel(GateArgs args) {
  TakeTurn();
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
  TakeTurn();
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

struct RotateInLanes : RotateArgs {
  int lanes;  // A power of two: at least the packs in half a head, or else 32.
};

// So many neighbouring lanes take a head, and each holds matching packs of its two halves.
template <typename P>
__global__ void RotateKernel(RotateInLanes args) {
  TakeTurn();
  const int lanes = args.lanes;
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

// A block takes kReduceColumns columns of one range. Its threads take runs of the rows, and the
// results of those are then combined in order.
inline constexpr int kReduceColumns = 16;

template <typename T>
__global__ void ReduceRowsKernel(ReduceArgs args) {
  TakeTurn();
  constexpr int kRuns = kThreads / kReduceColumns;
  __shared__ float totals[kThreads];
  const int column = blockIdx.y * kReduceColumns + threadIdx.x % kReduceColumns;
  const int run = threadIdx.x / kReduceColumns;
  const RowRange range = args.ranges[blockIdx.x];
  const T* in = static_cast<const T*>(args.in) + range.first * args.width + column;
  const bool largest = args.reduction == Reduction::kMax;
  const bool weighted = args.reduction == Reduction::kWeightedSum;
  float total = largest ? -INFINITY : 0;
  const auto combine = [&](float x) {
    total = !largest ? total + x : x > total || isnan(x) ? x : total;
  };
  const int end = column < args.width ? range.count * (run + 1) / kRuns : 0;
#pragma unroll 16
  for (int row = range.count * run / kRuns; row < end; ++row) {
    const float x = static_cast<float>(in[int64_t{row} * args.width]);
    combine(weighted ? static_cast<float>(range.weight + row) * x : x);
  }
  totals[threadIdx.x] = total;
  __syncthreads();
  if (run > 0 || column >= args.width) return;
  for (int other = 1; other < kRuns; ++other) combine(totals[other * kReduceColumns + threadIdx.x]);
  args.out[int64_t{blockIdx.x} * args.width + column] = total;
}

}  // namespace ringattn::kernels::encoder_cuda
