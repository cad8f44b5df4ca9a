// The contract between the ring and whatever turns a rank's Q, K and V into 8 bits.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/block_attention.h"
#include "kernels/pages.h"

namespace ringattn::kernels {

// The rows that share one scale, counted from the start of each TokenRun.
struct ScaleBlocks {
  int q = 1;   // 1, 32 or 64.
  int k = 32;  // 32 or 64.
  int v = 32;  // 32, 64, 128 or 256.
};

// Consecutive tokens of one sequence.
struct TokenRun {
  int32_t sequence = 0;
  int32_t row = 0;
  int32_t length = 0;
  int32_t paged_row = 0;  // For keys: the row in pages, a multiple of kPageKeys.
};

struct QuantizerJob {
  ScaleBlocks blocks;
  std::vector<TokenRun> queries;
  std::vector<TokenRun> keys;       // In order of sequence.
  std::vector<int64_t> kv_lengths;  // Of whole sequences, over all ranks.

  int64_t query_rows() const;
  int64_t paged_rows() const;
};

// A rank's keys of one sequence and K/V head, by channel. It may be an estimate from a sample.
struct KeySummary {
  float k_sum[kLargestQuantizedHead];
  float v_sum[kLargestQuantizedHead];
  float v_lowest[kLargestQuantizedHead];
  float v_highest[kLargestQuantizedHead];
};

// It owns what it writes, but for the summaries. Calls queue their work and allocate nothing.
class Quantizer {
 public:
  virtual ~Quantizer() = default;

  // Writes this rank's summaries, [sequences, kv_heads].
  virtual absl::Status Summarize(const Operands& exact, KeySummary* summaries) = 0;

  // Follows Summarize, with the same operands. It takes the summaries of all ranks,
  // [ranks, sequences, kv_heads], and so finds the same centres as they.
  virtual absl::StatusOr<QuantizedOperands> Quantize(const Operands& exact,
                                                     const KeySummary* summaries, int ranks) = 0;
};

// The most rows that a quantizer takes together. No scale spans two such chunks.
inline constexpr int kChunkRows = 256;
std::vector<TokenRun> CutIntoChunks(std::span<const TokenRun> ranges);

// An upper bound on the device memory that a quantizer allocates.
int64_t QuantizerBytes(const AttentionProblem& problem, const QuantizerJob& job);

}  // namespace ringattn::kernels
