// Each kernel gives a warp one row of one head.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>

#include "kernels/arithmetic.h"
#include "kernels/unfused/scratch.h"
#include "kernels/unfused/stages.h"

namespace ringattn::kernels::unfused {
namespace {

constexpr int kWarps = 4;

__device__ int Lane() { return threadIdx.x; }
__device__ int Row() { return blockIdx.x * kWarps + threadIdx.y; }
__device__ float* MatrixOf(PerHead matrices) {
  return matrices.data + blockIdx.y * matrices.stride;
}
__device__ int HeadOf(const Work& work) { return work.first_head + blockIdx.y; }

__device__ float Load(DType dtype, const void* tensor, int64_t i) {
  if (dtype == DType::kF32) return static_cast<const float*>(tensor)[i];
  if (dtype == DType::kF16) return __half2float(static_cast<const __half*>(tensor)[i]);
  return __bfloat162float(static_cast<const __nv_bfloat16*>(tensor)[i]);
}

__device__ void Store(DType dtype, void* tensor, int64_t i, float value) {
  if (dtype == DType::kF32) {
    static_cast<float*>(tensor)[i] = value;
  } else if (dtype == DType::kF16) {
    static_cast<__half*>(tensor)[i] = __float2half(value);
  } else {
    static_cast<__nv_bfloat16*>(tensor)[i] = __float2bfloat16(value);
  }
}

// This warp's row of the running state.
struct RowState {
  __device__ explicit RowState(const Work& work)
      : sums(MatrixOf(work.state) + Row() * work.step.v_head_size),
        max(MatrixOf(work.state)[kTileRows * work.step.v_head_size + 2 * Row()]),
        total((&max)[1]) {}

  float* sums;
  float& max;
  float& total;
};

__device__ void WidenRow(DType dtype, ConstRows from, int64_t first_row, int head, int size,
                         PerHead to) {
  const int64_t start = (first_row + Row()) * from.stride + int64_t{head} * size;
  for (int i = Lane(); i < size; i += 32) {
    MatrixOf(to)[Row() * size + i] = Load(dtype, from.data, start + i);
  }
}

__global__ void WidenQueriesKernel(Work work, PerHead q) {
  if (Row() >= work.queries.length) return;
  WidenRow(work.dtype, work.step.operands.q, work.queries.row, HeadOf(work), work.step.head_size,
           q);
}

__global__ void WidenKeysKernel(Work work, KeySegment keys, PerHead k, PerHead v) {
  if (Row() >= keys.length) return;
  const cuda::StepArguments& step = work.step;
  const int head = step.KvHead(HeadOf(work));
  WidenRow(work.dtype, step.operands.k, keys.row, head, step.head_size, k);
  WidenRow(work.dtype, step.operands.v, keys.row, head, step.v_head_size, v);
}

// The score of this warp's query for the key at `position`. Unlike the fused kernels' scoring, it
// uses the exact tanh, and needs no particular layout.
__device__ float Score(const Work& work, int position, float product) {
  const cuda::Scoring& scoring = work.step.scoring;
  const int offset = position - (work.queries.position + Row());
  if (offset < -scoring.mask.left || offset > scoring.mask.right) return -INFINITY;
  const int64_t head = work.step.first_head + HeadOf(work);
  if (const BlockMaskShape& mask = work.step.block_mask; mask.size > 0) {
    const int64_t row = mask.RowOf(head, work.queries.index + Row());
    if (work.step.operands.block_mask[row + position / mask.size] == 0) return -INFINITY;
  }

  float score = product * scoring.scale;
  if (scoring.softcap > 0) score = scoring.softcap * tanhf(score / scoring.softcap);

  const auto* table = static_cast<const float*>(scoring.table);
  if (scoring.bias == BiasKind::kAlibi) return score - table[head] * abs(offset);
  if (scoring.bias == BiasKind::kByOffset) {
    const int radius = scoring.radius;
    return score + table[head * (2 * radius + 1) + radius + max(-radius, min(offset, radius))];
  }
  if (scoring.bias == BiasKind::kDense) {
    const int64_t row = head * scoring.dense_queries + work.queries.index + Row();
    return score + Load(scoring.dense_dtype, scoring.table, row * scoring.dense_keys + position);
  }
  return score;
}

__global__ void WeighKernel(Work work, KeySegment keys, PerHead products) {
  if (Row() >= work.queries.length) return;
  float* scores = MatrixOf(products) + Row() * keys.length;
  const RowState state(work);
  const float old_max = work.has_state ? state.max : -INFINITY;
  const float old_total = work.has_state ? state.total : 0;

  float top = old_max;
  for (int i = Lane(); i < keys.length; i += 32) {
    scores[i] = Score(work, keys.position + i, scores[i]);
    top = fmaxf(top, scores[i]);
  }
  for (int step = 16; step > 0; step /= 2) top = fmaxf(top, __shfl_xor_sync(~0U, top, step));
  const float base = top == -INFINITY ? 0 : top;

  float total = 0;
  for (int i = Lane(); i < keys.length; i += 32) {
    scores[i] = expf(scores[i] - base);
    total += scores[i];
  }
  for (int step = 16; step > 0; step /= 2) total += __shfl_xor_sync(~0U, total, step);

  const float decay = expf(old_max - base);
  if (work.has_state) {
    for (int i = Lane(); i < work.step.v_head_size; i += 32) state.sums[i] *= decay;
  }
  __syncwarp();  // Every lane has read the old statistics.
  if (Lane() == 0) {
    state.max = top;
    state.total = old_total * decay + total;
  }
}

__global__ void FinishKernel(Work work) {
  if (Row() >= work.queries.length) return;
  const Operands& operands = work.step.operands;
  const RowState state(work);
  const float total = work.has_state ? state.total : 0;
  const int size = work.step.v_head_size;
  const int64_t row = work.queries.row + Row();
  const int64_t start = row * operands.out.stride + int64_t{HeadOf(work)} * size;
  for (int i = Lane(); i < size; i += 32) {
    Store(work.step.out_dtype, operands.out.data, start + i,
          total == 0 ? 0 : state.sums[i] / total);
  }
  if (Lane() == 0 && operands.lse != nullptr) {
    operands.lse[row * work.step.heads + HeadOf(work)] =
        total == 0 ? -INFINITY : state.max + logf(total);
  }
}

template <typename... Args>
cudaError_t Launch(void (*kernel)(Work, Args...), int rows, cudaStream_t stream, const Work& work,
                   Args... args) {
  kernel<<<dim3(CeilDiv(rows, kWarps), work.heads), dim3(32, kWarps), 0, stream>>>(work, args...);
  return cudaGetLastError();
}

}  // namespace

cudaError_t WidenQueries(const Work& work, PerHead q, cudaStream_t stream) {
  return Launch(WidenQueriesKernel, work.queries.length, stream, work, q);
}

cudaError_t WidenKeys(const Work& work, KeySegment keys, PerHead k, PerHead v,
                      cudaStream_t stream) {
  return Launch(WidenKeysKernel, keys.length, stream, work, keys, k, v);
}

cudaError_t Weigh(const Work& work, KeySegment keys, PerHead scores, cudaStream_t stream) {
  return Launch(WeighKernel, work.queries.length, stream, work, keys, scores);
}

cudaError_t Finish(const Work& work, cudaStream_t stream) {
  return Launch(FinishKernel, work.queries.length, stream, work);
}

}  // namespace ringattn::kernels::unfused
