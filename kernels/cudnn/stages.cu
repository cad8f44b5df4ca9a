#include "kernels/cudnn/stages.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <bit>

#include "kernels/arithmetic.h"

namespace ringattn::kernels::cudnn {
namespace {

constexpr int kThreads = 256;
constexpr int kValuesPerThread = sizeof(uint4) / sizeof(uint16_t);
constexpr int kRowsPerCheck = 512;
constexpr int kMostGridRows = 65535;

__global__ void Describe(List<Piece> pieces, RowStrides strides, int32_t first_lse_row,
                         Batch* batch) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i > kMostPieces) return;
  Piece piece = pieces.data[min(i, pieces.count - 1)];
  if (i >= pieces.count)
    piece = {piece.query_row + piece.queries, 0, piece.key_row + piece.keys, 0};
  auto& offsets = batch->offsets.of;
  offsets[kQ][i] = piece.query_row * strides[kQ];
  offsets[kK][i] = piece.key_row * strides[kK];
  offsets[kV][i] = piece.key_row * strides[kV];
  offsets[kOut][i] = piece.query_row * strides[kOut];
  offsets[kLse][i] = (piece.query_row - first_lse_row) * strides[kLse];
  if (i == kMostPieces) return;
  batch->all.queries[i] = piece.queries;
  batch->all.keys[i] = piece.keys;
  batch->extreme.queries[i] = batch->extreme.keys[i] = 0;
}

// A block takes some rows of one head. Results are means of values, so none overflows if the
// largest value is below 2^15. If that is at least 2^-4, even the mean of a million values keeps
// as many bits in f16's subnormals as in bf16.
__global__ void CheckRange(RangeCheck check) {
  constexpr uint32_t kLeast = 0x3D80;   // 2^-4
  constexpr uint32_t kBeyond = 0x4700;  // 2^15
  const int index = blockIdx.y;
  const Piece piece = check.pieces.data[index];
  const int first_key = blockIdx.x / check.kv_heads * kRowsPerCheck;
  const int loads_per_row = check.size / kValuesPerThread;
  const int loads = min(piece.keys - first_key, kRowsPerCheck) * loads_per_row;
  const uint16_t* values = static_cast<const uint16_t*>(check.v.data) +
                           (piece.key_row + first_key) * check.v.stride +
                           blockIdx.x % check.kv_heads * check.size;
  uint32_t pair = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < loads; i += kThreads) {
    const uint4 bits = reinterpret_cast<const uint4*>(
        values + i / loads_per_row * check.v.stride)[i % loads_per_row];
    for (const uint32_t two : {bits.x, bits.y, bits.z, bits.w}) {
      pair = __vmaxu2(pair, two & 0x7FFF7FFF);
    }
  }
  const uint32_t largest = max(pair >> 16, pair & 0xFFFF);
  const bool too_large = __syncthreads_or(largest >= kBeyond);
  const bool too_small = __syncthreads_or(largest > 0) && !__syncthreads_or(largest >= kLeast);
  if (threadIdx.x > 0 || !(too_large || too_small)) return;
  check.batch->extreme.queries[index] = piece.queries;
  check.batch->extreme.keys[index] = piece.keys;
}

struct alignas(16) Floats {
  float at[kValuesPerThread];
};

template <typename Half>
struct alignas(16) Halves {
  Half at[kValuesPerThread];
};

template <typename Half>
__device__ Floats Widen(const void* from) {
  const auto halves = *static_cast<const Halves<Half>*>(from);
  Floats floats;
  for (int i = 0; i < kValuesPerThread; ++i) floats.at[i] = static_cast<float>(halves.at[i]);
  return floats;
}

template <typename Half>
__device__ void Narrow(const Floats& floats, void* to) {
  Halves<Half> halves;
  for (int i = 0; i < kValuesPerThread; ++i) halves.at[i] = static_cast<Half>(floats.at[i]);
  *static_cast<Halves<Half>*>(to) = halves;
}

// One thread's values, of one head in one row.
struct Place {
  int64_t vector;  // row * heads + head, counted from Merge::first_row.
  int column;
  void* out;
  float* lse;  // Null for all but one thread of a head.
};

// A head's threads lie in one warp, and all are present when `visit` is called.
template <typename Visit>
__device__ void ForEachPlace(const Merge& merge, int log_lanes, Visit visit) {
  for (int index = blockIdx.y; index < merge.runs.count; index += gridDim.y) {
    const MergeRun run = merge.runs.data[index];
    const int64_t threads = int64_t{run.length} * merge.heads << log_lanes;
    const int column = (threadIdx.x & ((1 << log_lanes) - 1)) * kValuesPerThread;
    for (int64_t start = int64_t{blockIdx.x} * kThreads; start < threads;
         start += int64_t{gridDim.x} * kThreads) {
      const bool busy = start + threadIdx.x < threads && column < merge.size;
      const unsigned lanes = __ballot_sync(~0U, busy);
      if (!busy) continue;
      const int64_t within = (start + threadIdx.x) >> log_lanes;
      const int64_t row = run.row + within / merge.heads;
      const int64_t head = within % merge.heads;
      const bool has_lse = column == 0 && merge.lse != nullptr;
      visit(run, lanes,
            Place{.vector = (row - merge.first_row) * merge.heads + head,
                  .column = column,
                  .out = static_cast<uint16_t*>(merge.out.data) + row * merge.out.stride +
                         head * merge.size + column,
                  .lse = has_lse ? merge.lse + row * merge.heads + head : nullptr});
    }
  }
}

__global__ void Join(Merge merge, int log_lanes) {
  ForEachPlace(merge, log_lanes, [&](const MergeRun& run, unsigned lanes, const Place& place) {
    const bool extreme = merge.batch->extreme.queries[run.piece] > 0;
    Floats values = extreme ? Widen<__nv_bfloat16>(place.out) : Widen<__half>(place.out);
    float lse = merge.part_lse[place.vector];
    auto* state = reinterpret_cast<Floats*>(merge.state + place.vector * merge.size + place.column);
    if (run.resume) {
      const Floats earlier = *state;
      const float earlier_lse = merge.state_lse[place.vector];
      const float top = fmaxf(lse, earlier_lse);
      const float weight = expf(lse - top);
      const float earlier_weight = expf(earlier_lse - top);
      const float total = weight + earlier_weight;
      for (int i = 0; i < kValuesPerThread; ++i) {
        values.at[i] = weight / total * values.at[i] + earlier_weight / total * earlier.at[i];
      }
      lse = top + logf(total);
    }
    __syncwarp(lanes);  // All of a head's threads have read the statistic that one now replaces.
    if (!run.finish) {
      *state = values;
      if (place.column == 0) merge.state_lse[place.vector] = lse;
      return;
    }
    merge.dtype == DType::kF16 ? Narrow<__half>(values, place.out)
                               : Narrow<__nv_bfloat16>(values, place.out);
    if (place.lse != nullptr) *place.lse = lse;
  });
}

__global__ void Blank(Merge merge, int log_lanes) {
  ForEachPlace(merge, log_lanes, [](const MergeRun&, unsigned, const Place& place) {
    *static_cast<uint4*>(place.out) = {};
    if (place.lse != nullptr) *place.lse = -INFINITY;
  });
}

cudaError_t LaunchOnRuns(void (*kernel)(Merge, int), const Merge& merge, cudaStream_t stream) {
  constexpr int64_t kMostBlocks = 1 << 16;
  const int log_lanes = std::bit_width<unsigned>(merge.size / kValuesPerThread - 1);
  const int runs = std::min(merge.runs.count, kMostGridRows);
  const int64_t blocks = CeilDiv(int64_t{merge.most_rows} * merge.heads << log_lanes, kThreads);
  const dim3 grid(std::min(blocks, kMostBlocks / runs), runs);
  kernel<<<grid, kThreads, 0, stream>>>(merge, log_lanes);
  return cudaGetLastError();
}

}  // namespace

cudaError_t DescribeBatch(List<Piece> pieces, const RowStrides& strides, int32_t first_lse_row,
                          Batch* batch, cudaStream_t stream) {
  Describe<<<CeilDiv(kMostPieces + 1, kThreads), kThreads, 0, stream>>>(pieces, strides,
                                                                        first_lse_row, batch);
  return cudaGetLastError();
}

cudaError_t FindExtremePieces(const RangeCheck& check, cudaStream_t stream) {
  const dim3 grid(CeilDiv(check.most_keys, kRowsPerCheck) * check.kv_heads, check.pieces.count);
  CheckRange<<<grid, kThreads, 0, stream>>>(check);
  return cudaGetLastError();
}

cudaError_t MergeResults(const Merge& merge, cudaStream_t stream) {
  return LaunchOnRuns(Join, merge, stream);
}

cudaError_t WriteBlanks(const Merge& merge, cudaStream_t stream) {
  return LaunchOnRuns(Blank, merge, stream);
}

}  // namespace ringattn::kernels::cudnn
