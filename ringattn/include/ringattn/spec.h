// What one attention job computes. docs/attention.md gives the same in formulas.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "ringattn/types.h"

namespace ringattn {

inline constexpr int kMaxHeads = 1 << 14;
inline constexpr int64_t kMaxLength = (int64_t{1} << 29) - 1;  // Of one sequence.
inline constexpr int64_t kMaxTokens = int64_t{1} << 30;        // Of all queries, or of all keys.

// For query i and key j of one sequence, r = j - (i + kv_length - q_length).
// A window keeps -left <= r <= right.
struct Window {
  int64_t left = 0;
  int64_t right = 0;
};

// T5's relative bias: table[head][bucket(r)], two-sided, or one-sided for causal attention.
struct BucketedBias {
  int buckets = 0;
  int max_distance = 0;
  std::vector<float> table;  // [heads, buckets]
};

// The shape of a [heads, queries, keys] bias that the batch shares. Its values come with the
// tensors.
struct DenseBias {
  DType dtype = DType::kF32;
  int64_t queries = 0;
  int64_t keys = 0;
};

// Hides whole squares of `block_size` queries by `block_size` keys. Blocks count from the start of
// each sequence, and the batch shares the mask. See docs/block-masks.md.
struct BlockMask {
  int block_size = 128;      // Or 64.
  int heads = 1;             // Or as many as the spec has.
  int64_t query_blocks = 0;  // Exactly as many as cover the longest sequence.
  int64_t key_blocks = 0;

  // [heads, query_blocks, key_blocks] on the host, where 0 hides. If it is null, the values come
  // with the tensors. They may then change from run to run, but hidden keys travel too.
  std::shared_ptr<const std::vector<uint8_t>> kept;
};

// How many consecutive tokens of Q, K and V share a scale. All 0: the library's own scheme.
struct Sage {
  int q_block = 0;
  int k_block = 0;
  int v_block = 0;

  bool operator==(const Sage&) const = default;
};

struct AttentionSpec {
  DType dtype = DType::kBF16;
  int heads = 0;
  int kv_heads = 0;     // 0: as many as `heads`.
  int head_size = 0;    // From 1 to 256.
  int v_head_size = 0;  // 0: as `head_size`.

  std::vector<int64_t> lengths;     // Queries in each sequence. A length may be 0.
  std::vector<int64_t> kv_lengths;  // Empty: as `lengths`.

  float q_scaling = 1;  // Scores are divided by sqrt(head_size) * q_scaling.
  float softcap = 0;    // If above 0, a score becomes softcap * tanh(score / softcap).
  bool causal = false;  // Keeps r <= 0.
  std::optional<Window> window;

  // At most one bias.
  std::vector<float> alibi_slopes;  // [heads]
  std::optional<BucketedBias> bucketed_bias;
  std::optional<DenseBias> dense_bias;

  std::optional<Sage> sage;  // Attention in 8 bits, where it can run. See docs/sage.md.

  std::optional<BlockMask> block_mask;  // A pair is seen only if every mask allows it.
};

// INVALID_ARGUMENT, naming the field and its value, unless the spec can run.
absl::Status Validate(const AttentionSpec& spec);

// How ranks exchange data: K and V round a ring, heads all-to-all, or both.
enum class Strategy { kAuto, kRing, kUlysses, kHybrid };

enum class TransportKind { kAuto, kNccl, kPeerCopy, kGloo };

std::string_view Name(Strategy strategy);
std::string_view Name(TransportKind kind);

// Consecutive tokens of one sequence, in consecutive rows of a rank's tensors.
struct TokenRange {
  int64_t sequence = 0;
  int64_t position = 0;  // Of the first token in its sequence.
  int64_t length = 0;
  int64_t row = 0;  // Of the first token on the rank.

  bool operator==(const TokenRange&) const = default;
};

// The caller's own choice of which rank holds which tokens. A rank's ranges are in order of
// sequence and position, and fill its rows from 0. It may have none. No token is on two ranks.
struct Shards {
  std::vector<std::vector<TokenRange>> queries;  // By rank. Together they hold every query.
  std::vector<std::vector<TokenRange>> keys;     // By rank. Empty: as `queries`.
  bool masks_keys = false;  // Keys that no rank holds are masked, as padding is, and not an error.
};

// One rank's shard of a job, in its device's memory.
struct AttentionTensors {
  ConstRows q;                          // [query rows, heads, head_size]
  ConstRows k;                          // [key rows, kv_heads, head_size]
  ConstRows v;                          // [key rows, kv_heads, v_head_size]
  Rows out;                             // [query rows, heads, v_head_size]
  float* lse = nullptr;                 // [query rows, heads], or null if it is not wanted.
  const void* dense_bias = nullptr;     // The whole table, on every rank.
  const uint8_t* block_mask = nullptr;  // Likewise, unless the spec holds its values.
};

}  // namespace ringattn
