// Folds a tile of logits on a GPU, while the product has just left it in the cache.
#include "kernels/arithmetic.h"
#include "kernels/encoder/decoder_cuda.cuh"
#include "kernels/encoder/logits.h"

namespace ringattn::kernels {
namespace decoder_cuda {
namespace {

constexpr int kWarps = 4;

// Rounded by itself, so that a logit has the same bits wherever it is used.
template <typename T>
__device__ float LogitOf(const FoldArgs& args, T stored) {
  const float logit = __fmul_rn(args.scale, static_cast<float>(stored));
  return args.softcap > 0 ? __fmul_rn(args.softcap, tanhf(logit / args.softcap)) : logit;
}

// A warp takes a row, and passes over it for the largest logit and then for the sum.
template <typename R>
__global__ void FoldKernel(FoldArgs args) {
  const int64_t row = GlobalThread() / 32;
  if (row >= args.rows) return;
  const int lane = threadIdx.x % 32;
  const auto* stored = static_cast<const typename R::Element*>(args.stored) + row * args.columns;
  const auto for_each_logit = [&](auto visit) {
#pragma unroll 4
    for (int column = lane * R::kSize; column < args.columns; column += 32 * R::kSize) {
      const R run = *reinterpret_cast<const R*>(stored + column);
      for (int i = 0; i < R::kSize; ++i) visit(column + i, LogitOf(args, run.values[i]));
    }
  };

  LogitSummary summary = args.first_id == 0 ? LogitSummary{-INFINITY} : args.summaries[row];
  float top = summary.top;
  int top_id = summary.top_id;
  for_each_logit([&](int column, float logit) {
    if (logit > top) {
      top = logit;
      top_id = args.first_id + column;
    }
  });
  for (int distance = 16; distance > 0; distance /= 2) {
    const float other = __shfl_xor_sync(~0U, top, distance);
    const int other_id = __shfl_xor_sync(~0U, top_id, distance);
    if (other > top || (other == top && other_id < top_id)) {
      top = other;
      top_id = other_id;
    }
  }

  float sum = 0;
  for_each_logit([&](int, float logit) { sum += __expf(logit - top); });
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
  if (lane != 0) return;
  if (const int column = args.targets[row] - args.first_id; column >= 0 && column < args.columns) {
    summary.target = LogitOf(args, stored[column]);
  }
  args.summaries[row] = {top, summary.sum * expf(summary.top - top) + sum, summary.target, top_id};
}

}  // namespace
}  // namespace decoder_cuda

absl::Status FoldLogitsOnGpu(Device& device, const FoldArgs& args) {
  using namespace decoder_cuda;
  if (args.rows == 0) return absl::OkStatus();
  cudaStream_t stream = cuda::Activate(device);
  return LaunchFor(args.dtype, args.columns, [&](auto run) {
    FoldKernel<decltype(run)><<<CeilDiv(args.rows, kWarps), 32 * kWarps, 0, stream>>>(args);
  });
}

}  // namespace ringattn::kernels
