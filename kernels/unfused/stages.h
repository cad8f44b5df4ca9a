// The unfused kernel's work around its two products.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/step_arguments.h"

namespace ringattn::kernels::unfused {

// One fp32 matrix for each head of a group.
struct PerHead {
  float* data;
  int64_t stride;
};

// One tile of queries, for heads [first_head, first_head + heads) of the kernel's.
struct Work {
  cuda::StepArguments step;
  DType dtype;
  QuerySegment queries;
  int32_t first_head;
  int32_t heads;
  PerHead state;   // As Scratch::state.
  bool has_state;  // False until the queries have met a key.
};

// Copies the queries to [queries, head_size] matrices.
cudaError_t WidenQueries(const Work& work, PerHead q, cudaStream_t stream);

// Copies the keys and values that each query head uses to [keys, size] matrices.
cudaError_t WidenKeys(const Work& work, KeySegment keys, PerHead k, PerHead v, cudaStream_t stream);

// Turns [queries, keys] products into softmax weights, and rescales the state to match them.
cudaError_t Weigh(const Work& work, KeySegment keys, PerHead scores, cudaStream_t stream);

// Writes the output and the log-sum-exp.
cudaError_t Finish(const Work& work, cudaStream_t stream);

}  // namespace ringattn::kernels::unfused
