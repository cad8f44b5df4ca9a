#include "ringattn/plan/kept_blocks.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "ringattn/plan/plan.h"
#include "ringattn/plan/problem.h"

namespace ringattn::internal {
namespace {

using kernels::QuerySegment;

static_assert(std::endian::native == std::endian::little);
constexpr int kWordBits = 64;

uint64_t WordAt(const char* bytes) {
  uint64_t word = 0;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

// Calls visit(index of a word, its bits from `first` up to `end`) along a row.
template <typename Visit>
void ForEachWord(const char* row, int64_t first, int64_t end, Visit visit) {
  for (int64_t index = first / kWordBits; index * kWordBits < end; ++index) {
    uint64_t word = WordAt(row + index * sizeof word);
    if (const int64_t before = first - index * kWordBits; before > 0)
      word &= ~uint64_t{0} << before;
    if (const int64_t left = end - index * kWordBits; left < kWordBits) {
      word &= (uint64_t{1} << left) - 1;
    }
    visit(index, word);
  }
}

// Calls visit(a row of blocks, the positions of its queries, those of the keys within their
// window).
template <typename Visit>
void ForEachRow(int size, const kernels::Mask& mask, QuerySegment queries, RowRun keys,
                Visit visit) {
  while (queries.length > 0) {
    const RowRun rows = {queries.position, std::min(queries.length, size - queries.index % size)};
    const int64_t begin = std::max(keys.row, rows.row - mask.left);
    const int64_t end = std::min(keys.end(), rows.end() + mask.right);
    if (begin < end) visit(queries.index / size, rows, RowRun{begin, end - begin});
    queries = queries.From(static_cast<int32_t>(rows.length));
  }
}

}  // namespace

QuerySegment SegmentOf(const ValidSpec& spec, const TokenRange& queries) {
  const int64_t shift = spec->kv_lengths[queries.sequence] - spec->lengths[queries.sequence];
  return {.row = static_cast<int32_t>(queries.row),
          .length = static_cast<int32_t>(queries.length),
          .index = static_cast<int32_t>(queries.position),
          .position = static_cast<int32_t>(queries.position + shift),
          .sequence = static_cast<int32_t>(queries.sequence)};
}

std::string KeptBlocks::Pack(std::span<const uint8_t> kept, int64_t key_blocks) {
  std::string bits;
  for (; !kept.empty(); kept = kept.subspan(key_blocks)) {
    for (int64_t first = 0; first < key_blocks; first += 8) {
      int byte = 0;
      for (int bit = 0; bit < std::min<int64_t>(8, key_blocks - first); ++bit) {
        byte |= int{kept[first + bit] != 0} << bit;
      }
      bits.push_back(static_cast<char>(byte));
    }
  }
  return bits;
}

KeptBlocks::KeptBlocks(const ValidSpec& spec, std::string bits)
    : shape_(ShapeOf(spec->block_mask)),
      mask_(spec.mask()),
      row_bytes_(RowBytes(shape_.key_blocks)),
      bits_(std::move(bits)),
      head_blocks_(shape_.heads) {
  bits_.append(kSlack, 0);
  CountHeads();
  for (int64_t sequence = 0; sequence < std::ssize(spec->lengths); ++sequence) {
    const QuerySegment queries = SegmentOf(spec, {sequence, 0, spec->lengths[sequence]});
    const RowRun keys = {0, spec->kv_lengths[sequence]};
    pairs_ += Pairs(queries, keys);
    unmasked_pairs_ += VisiblePairs(mask_, {queries.position, queries.length}, keys);
    for (int head = 0; head < shape_.heads && queries.length > 0; ++head) {
      const char* const plane = PlaneOf(head);
      head_blocks_[head] += SumBlocks({&plane, 1}, queries, keys);
    }
  }
}

const char* KeptBlocks::PlaneOf(int head) const {
  return bits_.data() + (shape_.heads == 1 ? 0 : head) * row_bytes_ * shape_.query_blocks;
}

// Adds the heads up, 64 blocks at a time, with a carry from each digit to the next.
void KeptBlocks::CountHeads() {
  if (shape_.heads == 1) return head_counts_.push_back(bits_.data());
  const int64_t bytes = row_bytes_ * shape_.query_blocks;
  counters_.assign(std::bit_width<unsigned>(shape_.heads), std::string(bytes + kSlack, 0));
  for (int head = 0; head < shape_.heads; ++head) {
    for (int64_t at = 0; at < bytes; at += sizeof(uint64_t)) {
      uint64_t carry = WordAt(PlaneOf(head) + at);
      for (auto digit = counters_.begin(); carry != 0; ++digit) {
        const uint64_t before = WordAt(&(*digit)[at]);
        const uint64_t sum = before ^ carry;
        std::memcpy(&(*digit)[at], &sum, sizeof sum);
        carry &= before;
      }
    }
  }
  for (const std::string& digit : counters_) head_counts_.push_back(digit.data());
}

bool KeptBlocks::Keeps(int head, int64_t query, int64_t key) const {
  const int64_t block = key / shape_.size;
  return (PlaneOf(head)[query / shape_.size * row_bytes_ + block / 8] >> block % 8 & 1) != 0;
}

std::vector<uint8_t> KeptBlocks::Unpack(int head) const {
  std::vector<uint8_t> kept(int64_t{shape_.query_blocks} * shape_.key_blocks);
  for (int64_t row = 0; row < shape_.query_blocks; ++row) {
    uint8_t* const to = kept.data() + row * shape_.key_blocks;
    ForEachWord(PlaneOf(head) + row * row_bytes_, 0, shape_.key_blocks,
                [to](int64_t index, uint64_t word) {
                  for (; word != 0; word &= word - 1)
                    to[index * kWordBits + std::countr_zero(word)] = 1;
                });
  }
  return kept;
}

int64_t KeptBlocks::Sum(Digits digits, int64_t row, int64_t first_block, int64_t end_block) const {
  int64_t sum = 0;
  for (size_t digit = 0; digit < digits.size(); ++digit) {
    ForEachWord(digits[digit] + row * row_bytes_, first_block, end_block,
                [&](int64_t, uint64_t word) {
                  if (word != 0) sum += int64_t{std::popcount(word)} << digit;
                });
  }
  return sum;
}

double KeptBlocks::SumBlocks(Digits digits, const QuerySegment& queries, RowRun keys) const {
  int64_t blocks = 0;
  ForEachRow(shape_.size, mask_, queries, keys, [&](int64_t row, RowRun, RowRun near) {
    blocks += Sum(digits, row, near.row / shape_.size, CeilDiv(near.end(), shape_.size));
  });
  return static_cast<double>(blocks);
}

// The blocks that every query of a row sees whole are counted together, and the few at either edge
// one by one.
double KeptBlocks::SumPairs(Digits digits, const QuerySegment& queries, RowRun keys) const {
  const int size = shape_.size;
  double pairs = 0;
  ForEachRow(size, mask_, queries, keys, [&](int64_t row, RowRun rows, RowRun near) {
    const int64_t first_whole = CeilDiv(std::max(near.row, rows.end() - 1 - mask_.left), size);
    const int64_t end_whole = std::min(near.end(), rows.row + 1 + mask_.right) / size;
    for (int64_t block = near.row / size; block * size < near.end();) {
      const int64_t end = block == first_whole ? std::max(end_whole, block + 1) : block + 1;
      const int64_t begin = std::max(block * size, near.row);
      const RowRun part = {begin, std::min((block + 1) * size, near.end()) - begin};
      pairs += static_cast<double>(Sum(digits, row, block, end)) * VisiblePairs(mask_, rows, part);
      block = end;
    }
  });
  return pairs;
}

double KeptBlocks::Blocks(const QuerySegment& queries, RowRun keys) const {
  return SumBlocks(head_counts_, queries, keys) / shape_.heads;
}

double KeptBlocks::Pairs(const QuerySegment& queries, RowRun keys) const {
  return SumPairs(head_counts_, queries, keys) / shape_.heads;
}

double KeptBlocks::Pairs(const QuerySegment& queries, RowRun keys, int head) const {
  const char* const plane = PlaneOf(head);
  return SumPairs({&plane, 1}, queries, keys);
}

std::vector<RowRun> KeptBlocks::SeenKeys(const QuerySegment& queries, int64_t keys) const {
  const int size = shape_.size;
  std::vector<uint64_t> seen(CeilDiv(keys, size * kWordBits));
  ForEachRow(size, mask_, queries, {0, keys}, [&](int64_t row, RowRun, RowRun near) {
    for (const char* digit : head_counts_) {
      ForEachWord(digit + row * row_bytes_, near.row / size, CeilDiv(near.end(), size),
                  [&](int64_t index, uint64_t word) { seen[index] |= word; });
    }
  });
  std::vector<RowRun> runs;
  for (int64_t index = 0; index < std::ssize(seen); ++index) {
    for (uint64_t word = seen[index]; word != 0; word &= word - 1) {
      const int64_t key = (index * kWordBits + std::countr_zero(word)) * size;
      const int64_t begin = key - key % kMaskedRunAlignment;
      if (runs.empty() || runs.back().end() < begin) runs.push_back({begin, 0});
      runs.back().length = begin + kMaskedRunAlignment - runs.back().row;
    }
  }
  return runs;
}

absl::StatusOr<ValidSpec> WithKeptBlocks(AttentionSpec given, std::string bits) {
  ASSIGN_OR_RETURN(const ValidSpec spec, ValidSpec::From(std::move(given)));
  const BlockMask mask = spec->block_mask.value_or(BlockMask{});
  const int64_t bytes = mask.heads * mask.query_blocks * KeptBlocks::RowBytes(mask.key_blocks);
  if (!spec->block_mask || std::ssize(bits) != bytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("block_mask.bits has ", bits.size(), " bytes, but its shape needs ", bytes));
  }
  return ValidSpec::From(*spec, std::make_shared<const KeptBlocks>(spec, std::move(bits)));
}

}  // namespace ringattn::internal
