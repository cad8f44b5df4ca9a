// The values of a block mask that is known ahead, in the form that planning reads. Pure.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/arithmetic.h"
#include "kernels/block_attention.h"
#include "ringattn/plan/sharding.h"
#include "ringattn/plan/valid_spec.h"

namespace ringattn::internal {

// Kernels are fastest under a block mask if runs of queries and keys start at multiples of this.
inline constexpr int64_t kMaskedRunAlignment = 128;

absl::Status CheckBlockSize(int size);

// These take a good block size, and a spec with good heads and lengths. The error has the shape
// that is wanted, which reads like "[8 or 1, 5, 5] for 600 queries and 600 keys in blocks of 128".
std::string WantedMaskShape(const AttentionSpec& spec, int block_size);
absl::Status CheckMaskShape(const AttentionSpec& spec, int block_size,
                            absl::Span<const int64_t> shape);

kernels::QuerySegment SegmentOf(const ValidSpec& spec, const TokenRange& queries);

// It belongs to one spec, whose causal mask and window also count in all its answers. A question
// costs a few operations for each 64 blocks of one head, however many heads there are.
class KeptBlocks {
 public:
  static constexpr int64_t RowBytes(int64_t key_blocks) { return CeilDiv(key_blocks, 8); }

  // From a byte for each block, in rows of `key_blocks`.
  static std::string Pack(std::span<const uint8_t> kept, int64_t key_blocks);

  // `bits` has a bit for each block of the spec's mask, from a byte's lowest up. Each row starts a
  // byte.
  KeptBlocks(const ValidSpec& spec, std::string bits);
  KeptBlocks(const KeptBlocks&) = delete;
  KeptBlocks& operator=(const KeptBlocks&) = delete;

  std::string_view bits() const { return {bits_.data(), bits_.size() - kSlack}; }

  // By the block mask alone. `head` is the job's, and the other two count in their sequence.
  bool Keeps(int head, int64_t query, int64_t key) const;

  // A byte for each block of one of the mask's heads.
  std::vector<uint8_t> Unpack(int head) const;

  // The blocks that a kernel computes for these queries and the keys at these positions, in the
  // mean head.
  double Blocks(const kernels::QuerySegment& queries, RowRun keys) const;

  // The same as pairs of a query and a key, in which every block counts whole.
  double BlockPairs(const kernels::QuerySegment& queries, RowRun keys) const {
    return Blocks(queries, keys) * shape_.size * shape_.size;
  }

  // The pairs that every mask keeps: in the mean head, and in one of the job's.
  double Pairs(const kernels::QuerySegment& queries, RowRun keys) const;
  double Pairs(const kernels::QuerySegment& queries, RowRun keys, int head) const;

  // Of the whole job: the mean head's pairs, their share of those that the other masks keep, and
  // the blocks of one of the job's heads.
  double pairs() const { return pairs_; }
  double density() const { return unmasked_pairs_ > 0 ? pairs_ / unmasked_pairs_ : 1; }
  double BlocksOfHead(int head) const { return head_blocks_[shape_.heads == 1 ? 0 : head]; }

  // The positions of the keys that some query sees in some head, of a sequence with so many. The
  // runs are in order, and widened to multiples of kMaskedRunAlignment.
  std::vector<RowRun> SeenKeys(const kernels::QuerySegment& queries, int64_t keys) const;

 private:
  static constexpr int kSlack = sizeof(uint64_t);  // So that any byte can start a word.

  // Planes have the form of one head's bits. Together these spell a number for each block, in
  // binary from the lowest digit up.
  using Digits = std::span<const char* const>;

  const char* PlaneOf(int head) const;
  void CountHeads();
  int64_t Sum(Digits digits, int64_t row, int64_t first_block, int64_t end_block) const;
  double SumBlocks(Digits digits, const kernels::QuerySegment& queries, RowRun keys) const;
  double SumPairs(Digits digits, const kernels::QuerySegment& queries, RowRun keys) const;

  const kernels::BlockMaskShape shape_;
  const kernels::Mask mask_;
  const int64_t row_bytes_;
  std::string bits_;
  std::vector<std::string> counters_;
  std::vector<const char*> head_counts_;  // Digits: how many heads keep each block.
  std::vector<double> head_blocks_;
  double pairs_ = 0;
  double unmasked_pairs_ = 0;
};

// The spec with these values of its block mask, in the form of KeptBlocks, or INVALID_ARGUMENT.
absl::StatusOr<ValidSpec> WithKeptBlocks(AttentionSpec spec, std::string bits);

}  // namespace ringattn::internal
