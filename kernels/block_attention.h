// The one contract between the ring and an attention kernel.
//
// A rank's queries stay put while keys come and go in steps. At each step the kernel continues from
// its running state (an fp32 accumulator with its softmax statistics) and writes that state back.
// A query's last step writes the output instead, so nothing is rounded to 16 bits on the way.
// Everything carries its position in its sequence, so masks and biases are right on any shard.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "kernels/pages.h"
#include "ringattn/types.h"

namespace ringattn::kernels {

// Longer than any sequence, and small enough that a position plus it fits in 32 bits.
inline constexpr int32_t kUnbounded = 1 << 29;

// With r = key position - query position, a key is visible if -left <= r <= right.
struct Mask {
  int32_t left = kUnbounded;
  int32_t right = kUnbounded;  // 0 is causal.
};

// A second mask, which hides whole squares of `size` queries by `size` keys. Its values come with
// each pass: a byte for each square, in [heads, query_blocks, key_blocks], of which 0 hides.
struct BlockMaskShape {
  int32_t size = 0;   // 64 or 128. 0: there is no such mask.
  int32_t heads = 1;  // 1, or the job's.
  int32_t query_blocks = 0;
  int32_t key_blocks = 0;

  constexpr int64_t bytes() const { return int64_t{heads} * query_blocks * key_blocks; }

  // Where the bytes start for one of the job's heads, and a query's index in its sequence.
  constexpr int64_t RowOf(int32_t head, int32_t query) const {
    return (int64_t{heads == 1 ? 0 : head} * query_blocks + query / size) * key_blocks;
  }
};

enum class BiasKind {
  kNone,
  kAlibi,     // -table[head] * |r|
  kByOffset,  // table[head][clamp(r, -radius, radius) + radius]: T5's buckets, spelt out.
  kDense,     // Operands::dense_bias[head][query index][key position]
};

// Tables are indexed by the job's heads: the kernel's head h is their `first_head + h`.
struct Bias {
  BiasKind kind = BiasKind::kNone;
  std::vector<float> table;  // On the host, for kAlibi and kByOffset.
  int32_t radius = 0;
  DType dense_dtype = DType::kF32;
  int64_t dense_queries = 0;
  int64_t dense_keys = 0;
};

// score = bias + cap(scale * q.k), where cap(x) = softcap * tanh(x / softcap) if softcap > 0.
struct AttentionProblem {
  DType dtype = DType::kF32;  // Of Q, K, V and the output.
  int32_t heads = 0;          // The query heads that this rank computes.
  int32_t first_head = 0;     // The job's index of the first of them.
  int32_t heads_per_kv_head = 1;
  int32_t head_size = 0;
  int32_t v_head_size = 0;
  float scale = 1;
  float softcap = 0;
  Mask mask;
  Bias bias;
  bool f32_out = false;  // The output is fp32 after all, as a partial result should be.
  // Q, K and V are read from Operands::quantized. Key rows are then rows in pages, and all keys of
  // a page before a segment's first are of its sequence, at the positions before it.
  bool quantized = false;
  BlockMaskShape block_mask;

  DType out_dtype() const { return f32_out ? DType::kF32 : dtype; }

  // K and V hold exactly the heads that these query heads use.
  int32_t KvHead(int32_t head) const {
    return (first_head + head) / heads_per_kv_head - first_head / heads_per_kv_head;
  }
  int32_t kv_heads() const { return heads == 0 ? 0 : KvHead(heads - 1) + 1; }
};

// Consecutive queries of one sequence, in consecutive rows of Q.
struct QuerySegment {
  int32_t row = 0;
  int32_t length = 0;
  int32_t index = 0;     // Of the first query in its sequence.
  int32_t position = 0;  // index + kv_length - q_length, which may be negative.
  int32_t sequence = 0;

  // The rest, after its first `skip` queries.
  constexpr QuerySegment From(int32_t skip) const {
    return {row + skip, length - skip, index + skip, position + skip, sequence};
  }
};

// Consecutive keys of one sequence, in consecutive rows of the step's K and V.
struct KeySegment {
  int32_t row = 0;
  int32_t length = 0;
  int32_t position = 0;
};

// One query segment against the keys of its sequence that a step holds. The kernel applies the
// masks.
struct Block {
  int32_t queries = 0;  // An index into BlockSchedule::queries, at most once a step.
  std::vector<KeySegment> keys;
};

// All of one rank's work. There is at least one step, and a step may be empty. Queries that see no
// key in any step get 0 and -inf.
struct BlockSchedule {
  std::vector<QuerySegment> queries;
  std::vector<std::vector<Block>> steps;
};

// Device memory. Strides are explicit here, never 0. Pointers, strides and head sizes are multiples
// of the kernel's alignment (kernels/capabilities.h).
struct Operands {
  ConstRows q;
  ConstRows k;
  ConstRows v;
  int64_t key_rows = 0;  // Rows of K and V. All are written and readable, even those in no segment.
  Rows out;
  float* lse = nullptr;  // [rows, heads], or null if it is not wanted.
  const void* dense_bias = nullptr;
  QuantizedOperands quantized;
  const uint8_t* block_mask = nullptr;  // Needs no alignment.
};

// A run of one step's work, after which the device can be given to other work.
struct StepPart {
  int32_t begin = 0;  // These two count what the kernel likes.
  int32_t end = 0;
  double share = 1;  // Of the step's arithmetic.
};

// A kernel bound to one problem and schedule. It owns the running state.
class BlockKernel {
 public:
  virtual ~BlockKernel() = default;

  // Queues one step on the device, and allocates nothing. A pass runs the steps in order, with the
  // same Q and outputs, and may leave out empty steps after the first. Passes may repeat.
  virtual absl::Status Run(int step, const Operands& operands) = 0;

  // Cuts a step into parts of about `share` each, if the kernel can do so without idle processors.
  // Running them in order gives the same bits as Run.
  virtual std::vector<StepPart> Parts(int /*step*/, double /*share*/) const { return {{}}; }
  virtual absl::Status RunPart(int step, const StepPart& /*part*/, const Operands& operands) {
    return Run(step, operands);
  }
};

}  // namespace ringattn::kernels
