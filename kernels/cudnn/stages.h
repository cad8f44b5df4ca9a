// The small kernels that run before and after each of cuDNN's.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>

#include "kernels/cudnn/calls.h"

namespace ringattn::kernels::cudnn {

enum Tensor { kQ, kK, kV, kOut, kLse, kTensors };
using RowStrides = std::array<int64_t, kTensors>;  // In elements.

// Where each piece begins in each tensor, in elements, and then where the last one ends.
struct alignas(16) Offsets {
  int64_t of[kTensors][kMostPieces + 2];
};

// cuDNN passes over a piece whose lengths are 0.
struct alignas(16) Lengths {
  int32_t queries[kMostPieces];
  int32_t keys[kMostPieces];
};

// One call's pieces, as cuDNN reads them from the device.
struct Batch {
  Offsets offsets;
  Lengths all;
  Lengths extreme;  // 0, but for pieces whose values lie outside the range of f16.
};

// On the device.
template <typename T>
struct List {
  const T* data = nullptr;
  int32_t count = 0;
};

// Fills up the batch with empty pieces. None is extreme yet.
cudaError_t DescribeBatch(List<Piece> pieces, const RowStrides& strides, int32_t first_lse_row,
                          Batch* batch, cudaStream_t stream);

struct RangeCheck {
  List<Piece> pieces;
  int32_t most_keys;
  ConstRows v;  // In bf16.
  int32_t kv_heads;
  int32_t size;
  Batch* batch;
};

// Makes a piece extreme if some of its results might overflow f16, or lose bits there.
cudaError_t FindExtremePieces(const RangeCheck& check, cudaStream_t stream);

// The tensors from `part_lse` on begin at `first_row`, and are dense.
struct Merge {
  List<MergeRun> runs;
  int32_t most_rows;  // Of a run.
  DType dtype;
  int32_t heads;
  int32_t size;
  const Batch* batch;
  Rows out;    // Holds the call's results: in bf16 for extreme pieces, and otherwise in f16.
  float* lse;  // Null if it is not wanted.
  int32_t first_row;
  const float* part_lse;
  float* state;
  float* state_lse;
};

// Joins a call's results to the state in fp32. A run that finishes writes the outputs instead.
cudaError_t MergeResults(const Merge& merge, cudaStream_t stream);

// Writes 0 and -inf to the outputs of the runs.
cudaError_t WriteBlanks(const Merge& merge, cudaStream_t stream);

}  // namespace ringattn::kernels::cudnn
