// The kernels that quantise Q, K and V. They are built for Hopper alone.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "kernels/quantizer.h"

namespace ringattn::kernels::sage {

// A 16-bit tensor, in chunks. All pointers here are to device memory.
struct Source {
  ConstRows rows;
  int heads;
  int size;
  int block;  // The rows that share a scale.
  const TokenRun* chunks;
  int chunk_count;

  constexpr int64_t head_chunks() const { return int64_t{chunk_count} * heads; }
};

struct Sequence {
  int32_t first_row;  // Of this rank's keys, which lie together.
  int32_t rows;
  int32_t length;  // Over all ranks.
};

struct Arguments {
  DType dtype;
  Source q, k, v;
  int first_head;
  int heads_per_kv_head;
  const Sequence* sequences;
  int sequence_count;
  PageFormat format;
  Centres* centres;
  int8_t* q_out;
  QueryScale* q_scales;
  std::byte* pages;
};

// These three are queued in this order.
cudaError_t LaunchSummarize(const Arguments& arguments, KeySummary* summaries, cudaStream_t stream);
cudaError_t LaunchFindCentres(const Arguments& arguments, const KeySummary* summaries, int ranks,
                              cudaStream_t stream);
cudaError_t LaunchQuantize(const Arguments& arguments, cudaStream_t stream);

}  // namespace ringattn::kernels::sage
