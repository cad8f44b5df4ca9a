#include "coordinator/requests/block_mask_request.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <string>
#include <utility>

#include "base/status_macros.h"
#include "coordinator/requests/request_limits.h"
#include "ringattn/plan/kept_blocks.h"

namespace ringattn::coordinator {
namespace {

using internal::KeptBlocks;
using internal::ValidSpec;

int64_t BytesOf(const BlockMask& mask) {
  return mask.heads * mask.query_blocks * KeptBlocks::RowBytes(mask.key_blocks);
}

absl::Status CheckLimits(const ValidSpec& spec, const BlockMask& mask) {
  if (BytesOf(mask) > kMaxMaskBytes) {
    return Invalid("block_mask takes ", BytesOf(mask),
                   " bytes at a bit for each block, but the limit is ", kMaxMaskBytes);
  }
  int64_t rows = 0;
  for (const int64_t length : spec->lengths) rows += mask.heads * CeilDiv(length, mask.block_size);
  if (rows <= kMaxMaskRows) return absl::OkStatus();
  return Invalid("block_mask has ", rows,
                 " rows over all its heads and all the sequences, but the limit is ", kMaxMaskRows);
}

absl::StatusOr<ValidSpec> With(const ValidSpec& spec, const BlockMask& mask, std::string bits) {
  AttentionSpec masked = *spec;
  masked.block_mask = mask;
  return internal::WithKeptBlocks(std::move(masked), std::move(bits));
}

}  // namespace

absl::StatusOr<int> BlockSizeOf(int32_t field) {
  const int size = field == 0 ? BlockMask().block_size : field;
  RETURN_IF_ERROR(internal::CheckBlockSize(size));
  return size;
}

absl::StatusOr<ValidSpec> WithBlockMask(const ValidSpec& spec, const v1::BlockMask& given) {
  ASSIGN_OR_RETURN(const int size, BlockSizeOf(given.block_size()));
  RETURN_IF_ERROR(internal::CheckMaskShape(*spec, size, given.shape()));
  const BlockMask mask = {size, static_cast<int>(given.shape(0)), given.shape(1), given.shape(2)};
  RETURN_IF_ERROR(CheckLimits(spec, mask));
  return With(spec, mask, given.bits());
}

absl::StatusOr<ValidSpec> WithRandomBlockMask(const ValidSpec& spec, double density,
                                              int32_t block_size) {
  if (!(density > 0 && density <= 1)) {
    return Invalid("density is ", density, ", but must be above 0 and at most 1");
  }
  ASSIGN_OR_RETURN(const int size, BlockSizeOf(block_size));
  BlockMask mask = {size, spec->heads, CeilDiv(std::ranges::max(spec->lengths), size),
                    CeilDiv(std::ranges::max(spec->kv_lengths), size)};
  if (!CheckLimits(spec, mask).ok()) mask.heads = 1;
  RETURN_IF_ERROR(CheckLimits(spec, mask));

  const int64_t blocks = mask.key_blocks;
  const int64_t kept = std::max<int64_t>(std::llround(density * blocks), 1);
  std::string bits(BytesOf(mask), 0);
  std::mt19937_64 random(1);
  for (int64_t row = 0; row < std::ssize(bits); row += KeptBlocks::RowBytes(blocks)) {
    // Floyd's way to draw distinct numbers.
    for (int64_t last = blocks - kept; last < blocks; ++last) {
      auto block = static_cast<int64_t>(random() % (last + 1));
      if ((bits[row + block / 8] >> block % 8 & 1) != 0) block = last;
      bits[row + block / 8] |= static_cast<char>(1 << block % 8);
    }
  }
  return With(spec, mask, std::move(bits));
}

}  // namespace ringattn::coordinator
