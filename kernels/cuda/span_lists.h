// The kernels behind SpanLister.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/step_arguments.h"

namespace ringattn::kernels::cuda {

// One step's, in device memory.
struct SpanLists {
  int32_t mask_heads;  // 1, or the step's heads.
  uint32_t entries_per_head;
  const uint32_t* starts;  // [tiles]
  uint32_t* counts;        // [mask_heads, tiles]
  KeptSpan* spans;         // [mask_heads, entries_per_head]
  KeptItem* items;         // [tiles * heads]
};

// Fills `counts`, `spans` and `items`, for a step that has an item.
cudaError_t WriteSpanLists(const StepArguments& step, const SpanLists& lists, cudaStream_t stream);

}  // namespace ringattn::kernels::cuda
