#include "kernels/quantizer.h"

#include <algorithm>

#include "kernels/arithmetic.h"

namespace ringattn::kernels {
namespace {

int64_t CountChunks(std::span<const TokenRun> ranges) {
  int64_t chunks = 0;
  for (const TokenRun& range : ranges) chunks += CeilDiv(range.length, kChunkRows);
  return chunks;
}

}  // namespace

int64_t QuantizerJob::query_rows() const {
  return queries.empty() ? 0 : int64_t{queries.back().row} + queries.back().length;
}

int64_t QuantizerJob::paged_rows() const {
  return keys.empty() ? 0 : keys.back().paged_row + RoundUp(keys.back().length, kPageKeys);
}

std::vector<TokenRun> CutIntoChunks(std::span<const TokenRun> ranges) {
  std::vector<TokenRun> chunks;
  for (const TokenRun& range : ranges) {
    for (int32_t at = 0; at < range.length; at += kChunkRows) {
      chunks.push_back({range.sequence, range.row + at, std::min(kChunkRows, range.length - at),
                        range.paged_row + at});
    }
  }
  return chunks;
}

int64_t QuantizerBytes(const AttentionProblem& problem, const QuantizerJob& job) {
  constexpr int64_t kAlignments = 4096;
  const PageFormat format(problem.head_size, problem.v_head_size);
  const int64_t kv_heads = problem.kv_heads();
  const size_t query = problem.heads * (format.k_size + sizeof(QueryScale));
  const size_t sequence = 3 * sizeof(int32_t) + kv_heads * sizeof(Centres);
  return kAlignments + job.paged_rows() * kv_heads * format.bytes_per_key() +
         static_cast<int64_t>(job.query_rows() * query + job.kv_lengths.size() * sequence +
                              (CountChunks(job.queries) + CountChunks(job.keys)) *
                                  sizeof(TokenRun));
}

}  // namespace ringattn::kernels
