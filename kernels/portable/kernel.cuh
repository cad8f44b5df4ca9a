// The portable kernel: FlashAttention-2's loop, on mma.sync and cp.async.
//
// A block of four warps takes one tile of queries of one head, and each warp owns one or two strips
// of 16 of its rows. K and V have one buffer each: V arrives while Q.K is computed, and the next K
// while P.V is. Heads smaller than the variant's size are filled up with zeros as they are loaded.
#pragma once

#include "kernels/cuda/scoring.cuh"
#include "kernels/portable/instructions.cuh"
#include "kernels/portable/variant.h"

namespace ringattn::kernels::portable {

template <typename T, int kHeadSize, bool kIsAdjusted>
struct Shape {
  using Element = T;
  static constexpr int kSize = kHeadSize;
  static constexpr bool kAdjusted = kIsAdjusted;

  // Two strips halve the reads of K and V from shared memory, where the registers allow it.
  static constexpr int kStrips = kSize <= 128 ? 2 : 1;
  static constexpr int kRows = kThreads / 32 * kStrips * 16;
  static constexpr int kKeys = kSize == 256 || (kSize == 128 && kAdjusted) ? 32 : 64;

  // 16 spare bytes put the eight rows that ldmatrix reads in different banks.
  static constexpr int kPitch = kSize * 2 + 16;
  static constexpr int kKeysAt = kRows * kPitch;
  static constexpr int kValuesAt = kKeysAt + kKeys * kPitch;
  static constexpr int kSharedBytes = kValuesAt + kKeys * kPitch;
  static_assert(kSharedBytes <= 99 << 10, "the limit of compute capabilities 8.6, 8.9 and 12.0");

  static constexpr int kFloatsPerState = kThreads * kStrips * (kSize / 2 + 4);
};

// Copies one head's rows from a tensor to shared memory, 16 bytes a thread at a time.
template <typename S, int kTileRows>
__device__ inline void LoadTile(uint32_t to, const ConstRows& tensor, int head, int size,
                                int first_row, int rows) {
  constexpr int kThreadsPerRow = S::kSize / 8;
  constexpr int kRowsAtOnce = kThreads / kThreadsPerRow;
  static_assert(kThreads % kThreadsPerRow == 0 && kTileRows % kRowsAtOnce == 0);
  const unsigned thread = ReadThreadIndex();
  const int row = thread / kThreadsPerRow;
  const int column = thread % kThreadsPerRow * 8;
  const int rows_left = column < size ? rows - row : 0;
  const auto* from = static_cast<const typename S::Element*>(tensor.data) +
                     (first_row + row) * tensor.stride + (head * size + column);
  to += row * S::kPitch + column * 2;
#pragma unroll
  for (int i = 0; i < kTileRows; i += kRowsAtOnce) {
    CopyOrZero(to + i * S::kPitch, from, i < rows_left);
    from += kRowsAtOnce * tensor.stride;
  }
}

// Walks an item's spans, kKeys keys at a time.
template <int kKeys>
class KeyCursor {
 public:
  __device__ KeyCursor(const cuda::StepArguments& step, const cuda::KeptItem& item)
      : next_(item.first), end_(item.first + item.count) {
    Advance(step);
  }

  __device__ bool done() const { return rest_.length <= 0; }
  __device__ int row() const { return rest_.row; }
  __device__ int position() const { return rest_.position; }
  __device__ int keys() const { return min(rest_.length, kKeys); }
  __device__ int hidden() const { return hidden_; }

  __device__ void Advance(const cuda::StepArguments& step) {
    rest_ = {rest_.row + kKeys, rest_.length - kKeys, rest_.position + kKeys};
    if (!done() || next_ == end_) return;
    rest_ = step.kept_spans == nullptr ? step.spans[next_] : step.KeptSpanAt(next_, hidden_);
    ++next_;
  }

 private:
  KeySegment rest_;  // Of the current span.
  int hidden_ = 0;
  uint32_t next_;
  uint32_t end_;
};

// One warp's rows, with their running state in registers.
template <typename S>
class WarpRows {
 public:
  using T = typename S::Element;
  using Scores = float[S::kStrips][S::kKeys / 2];

  __device__ static int FirstRow() { return threadIdx.x / 32 * S::kStrips * 16; }
  // The upper of this thread's two rows in a strip.
  __device__ static int ThreadRow(int strip) { return FirstRow() + strip * 16 + Lane() / 4; }

  // scores = Q.K
  __device__ static void Multiply(uint32_t shared, Scores& scores) {
    const uint32_t q = shared + FirstRow() * S::kPitch + DownThenAcross();
    const uint32_t k = shared + S::kKeysAt + AcrossThenDown();
#pragma unroll
    for (int depth = 0; depth < S::kSize; depth += 16) {
      Fragment queries[S::kStrips];
#pragma unroll
      for (int strip = 0; strip < S::kStrips; ++strip) {
        queries[strip] = LoadMatrices(q + strip * 16 * S::kPitch + depth * 2);
      }
#pragma unroll
      for (int key = 0; key < S::kKeys; key += 16) {
        const Fragment keys = LoadMatrices(k + key * S::kPitch + depth * 2);
#pragma unroll
        for (int strip = 0; strip < S::kStrips; ++strip) {
          MultiplyAdd<T>(queries[strip], keys, scores[strip] + key / 2);
        }
      }
    }
  }

  // Turns Q.K into softmax weights, and rescales the state to match them.
  __device__ void Weigh(const cuda::Scoring& scoring, cuda::ScoreTile tile, int hidden,
                        Scores& scores) {
    cuda::Affine affine[S::kStrips];
    float decay[S::kStrips][2];
    // Three loops keep the branches of the first and the last out of the exponentials.
#pragma unroll
    for (int strip = 0; strip < S::kStrips; ++strip) {
      tile.thread_row = ThreadRow(strip);
      affine[strip] = cuda::Score<S::kAdjusted>(scoring, tile, scores[strip]);
      cuda::ApplyBlockMask(hidden, FirstRow() / cuda::KeptSpan::kSide, tile, scores[strip]);
    }
#pragma unroll
    for (int strip = 0; strip < S::kStrips; ++strip) {
      softmax_[strip].Weigh(affine[strip], scores[strip], decay[strip]);
    }
#pragma unroll
    for (int strip = 0; strip < S::kStrips; ++strip) {
      cuda::Softmax::Rescale(decay[strip], sums_[strip]);
    }
  }

  // sums += P.V
  __device__ void Accumulate(uint32_t shared, const Scores& weights) {
    const uint32_t v = shared + S::kValuesAt + DownThenAcross();
#pragma unroll
    for (int key = 0; key < S::kKeys; key += 16) {
      Fragment rounded[S::kStrips];
#pragma unroll
      for (int i = 0; i < S::kStrips * 4; ++i) {
        const float* pair = weights[i / 4] + key / 2 + i % 4 * 2;
        rounded[i / 4].pairs[i % 4] = cuda::PackPair<T>(pair[0], pair[1]);
      }
#pragma unroll
      for (int column = 0; column < S::kSize; column += 16) {
        const Fragment values = LoadTransposedMatrices(v + key * S::kPitch + column * 2);
#pragma unroll
        for (int strip = 0; strip < S::kStrips; ++strip) {
          MultiplyAdd<T>(rounded[strip], values, sums_[strip] + column / 2);
        }
      }
    }
  }

  __device__ void Restore(const float* state) {
    ForEachRegister([&](float& value, int i) { value = state[i * kThreads + threadIdx.x]; });
  }
  __device__ void Save(float* state) {
    ForEachRegister([&](float& value, int i) { state[i * kThreads + threadIdx.x] = value; });
  }

  __device__ void Finish(const cuda::StepArguments& step, QuerySegment queries, int head) {
#pragma unroll
    for (int strip = 0; strip < S::kStrips; ++strip) softmax_[strip].JoinSums();
#pragma unroll
    for (int i = 0; i < S::kStrips * 2; ++i) {
      const int strip = i / 2;
      const int half = i % 2;
      float inverse;
      float lse;
      softmax_[strip].Finish(half, inverse, lse);
      if (ThreadRow(strip) + 8 * half >= queries.length) continue;

      const int64_t row = queries.row + ThreadRow(strip) + 8 * half;
      if (step.operands.lse != nullptr && cuda::KeysInOrder::First() == 0) {
        step.operands.lse[row * step.heads + head] = lse;
      }
      cuda::StoreRow<T>(step, row, head, half, inverse, sums_[strip]);
    }
  }

 private:
  __device__ static int Lane() { return threadIdx.x % 32; }

  // This lane's row for ldmatrix, for the two orders of a 16x16 block's four matrices.
  __device__ static int DownThenAcross() { return Lane() % 16 * S::kPitch + Lane() / 16 * 16; }
  __device__ static int AcrossThenDown() {
    return (Lane() % 8 + Lane() / 16 * 8) * S::kPitch + Lane() / 8 % 2 * 16;
  }

  template <typename Visit>
  __device__ void ForEachRegister(Visit visit) {
    int index = 0;
#pragma unroll
    for (int strip = 0; strip < S::kStrips; ++strip) {
#pragma unroll
      for (int i = 0; i < S::kSize / 2; ++i) visit(sums_[strip][i], index++);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        visit(softmax_[strip].reference[row], index++);
        visit(softmax_[strip].sum[row], index++);
      }
    }
  }

  float sums_[S::kStrips][S::kSize / 2] = {};
  cuda::Softmax softmax_[S::kStrips];
};

// Neighbouring blocks share a head, and so find its keys in the L2 cache.
__device__ inline cuda::KeptItem ItemOfBlock(const cuda::StepArguments& step) {
  if (step.kept_items != nullptr) return step.kept_items[blockIdx.x];
  const int tile = blockIdx.x % step.tile_count;
  return step.WholeItem(tile, blockIdx.x / step.tile_count);
}

template <typename S>
__device__ inline void AttendTile(const cuda::StepArguments& step, uint32_t shared) {
  const cuda::KeptItem item = ItemOfBlock(step);
  const int head = item.head;
  const int kv_head = step.KvHead(head);
  const Tile& tile = step.tiles[item.tile];
  const QuerySegment& queries = tile.queries;
  const int query_position = queries.position;
  const auto state = [&] {
    return step.states + (int64_t{tile.slot} * step.heads + head) * S::kFloatsPerState;
  };

  KeyCursor<S::kKeys> cursor(step, item);
  const auto load = [&](int offset, const ConstRows& tensor, int size) {
    LoadTile<S, S::kKeys>(shared + offset, tensor, kv_head, size, cursor.row(), cursor.keys());
  };
  if (!cursor.done()) {
    LoadTile<S, S::kRows>(shared, step.operands.q, head, step.head_size, queries.row,
                          queries.length);
    load(S::kKeysAt, step.operands.k, step.head_size);
  }
  WarpRows<S> rows;
  if (tile.resume) rows.Restore(state());

  while (!cursor.done()) {
    const cuda::ScoreTile where = {.head = step.first_head + head,
                                   .query_position = query_position,
                                   .query_index = queries.index,
                                   .rows = S::kRows,  // Rarely costs a mask, and saves a register.
                                   .key_position = cursor.position(),
                                   .keys = cursor.keys()};
    typename WarpRows<S>::Scores scores = {};
    AwaitCopies();
    load(S::kValuesAt, step.operands.v, step.v_head_size);
    rows.Multiply(shared, scores);

    const int hidden = cursor.hidden();
    cursor.Advance(step);
    AwaitCopies();
    if (!cursor.done()) load(S::kKeysAt, step.operands.k, step.head_size);
    rows.Weigh(step.scoring, where, hidden, scores);
    rows.Accumulate(shared, scores);
  }

  if (tile.finish) {
    rows.Finish(step, queries, head);
  } else {
    rows.Save(state());
  }
}

template <typename S>
__global__ void __launch_bounds__(kThreads, 2)
    AttentionKernel([[maybe_unused]] const __grid_constant__ cuda::StepArguments step) {
#if __CUDA_ARCH__ >= 800  // The capability table keeps older GPUs from launching it.
  extern __shared__ __align__(128) char shared[];
  AttendTile<S>(step, __cvta_generic_to_shared(shared));
#endif
}

template <typename S>
Variant VariantOfShape() {
  return {.kernel = reinterpret_cast<const void*>(AttentionKernel<S>),
          .tile_rows = S::kRows,
          .shared_bytes = S::kSharedBytes,
          .floats_per_state = S::kFloatsPerState};
}

template <int kSize>
Variant VariantOfSize(DType dtype, bool adjusted) {
  if (dtype == DType::kF16) {
    return adjusted ? VariantOfShape<Shape<__half, kSize, true>>()
                    : VariantOfShape<Shape<__half, kSize, false>>();
  }
  return adjusted ? VariantOfShape<Shape<__nv_bfloat16, kSize, true>>()
                  : VariantOfShape<Shape<__nv_bfloat16, kSize, false>>();
}

}  // namespace ringattn::kernels::portable
