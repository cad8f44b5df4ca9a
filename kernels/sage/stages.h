// The kernels that quantise Q, K and V. They are built for Hopper alone.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "kernels/quantizer.h"

namespace ringattn::kernels::sage {

// A 16-bit tensor, in chunks. All pointers here are to device memory.
struct Source {
  DType dtype;
  ConstRows rows;
  int heads;
  int size;
  const TokenRun* chunks;
  int chunk_count;
};

struct Sequence {
  int32_t first_chunk;  // Of this rank's keys.
  int32_t chunk_count;
  int32_t length;  // Over all ranks.
};

struct Sequences {
  const Sequence* list;
  int count;
  int kv_heads;
};

// How rows are scaled: less their centres, in blocks of `block` rows.
struct Scaling {
  const Centres* centres;
  int kv_heads;
  int block;
  PageFormat format;
};

struct QueryTarget {
  int8_t* q;
  QueryScale* scales;
  int first_head;
  int heads_per_kv_head;
};

// `partial` has room for a summary of each chunk and head.
cudaError_t LaunchSummarize(const Source& k, const Source& v, const Sequences& sequences,
                            KeySummary* partial, KeySummary* summaries, cudaStream_t stream);
cudaError_t LaunchFindCentres(const KeySummary* summaries, int ranks, const Sequences& sequences,
                              Centres* centres, cudaStream_t stream);

cudaError_t LaunchQuantizeQ(const Source& q, const Scaling& scaling, const QueryTarget& target,
                            cudaStream_t stream);
cudaError_t LaunchQuantizeK(const Source& k, const Scaling& scaling, std::byte* pages,
                            cudaStream_t stream);
cudaError_t LaunchQuantizeV(const Source& v, const Scaling& scaling, std::byte* pages,
                            cudaStream_t stream);

}  // namespace ringattn::kernels::sage
