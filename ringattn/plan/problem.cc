#include "ringattn/plan/problem.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/arithmetic.h"
#include "kernels/capabilities.h"
#include "ringattn/plan/plan.h"

namespace ringattn::internal {
namespace {

int StrictestAlignment(DeviceKind device, DType dtype) {
  int alignment = SizeOf(dtype);
  for (const kernels::KernelCapabilities& kernel : kernels::KernelTable()) {
    if (kernel.device == device && (kernel.takes_f32 || dtype != DType::kF32)) {
      alignment = std::max(alignment, kernel.alignment);
    }
  }
  return alignment;
}

// T5's bucket for key position minus query position. Half of a side's buckets hold one distance
// each, and the rest grow logarithmically up to max_distance.
int BucketOf(int offset, const BucketedBias& bias, bool causal) {
  const int buckets = causal ? bias.buckets : bias.buckets / 2;
  const int first = !causal && offset > 0 ? buckets : 0;
  const int distance = causal ? std::max(-offset, 0) : std::abs(offset);
  const int exact = buckets / 2;
  if (distance < exact) return first + distance;
  const double spread = std::log(static_cast<double>(distance) / exact) /
                        std::log(static_cast<double>(bias.max_distance) / exact);
  // The small term keeps a distance that lies exactly on a boundary out of the lower bucket.
  return first + std::min(exact + static_cast<int>(spread * (buckets - exact) + 1e-9), buckets - 1);
}

kernels::Bias SpellOutBuckets(const AttentionSpec& spec) {
  const BucketedBias& buckets = *spec.bucketed_bias;
  kernels::Bias bias = {.kind = kernels::BiasKind::kByOffset, .radius = BiasRadius(spec)};
  const int64_t width = 2 * bias.radius + 1;
  bias.table.resize(spec.heads * width);
  for (int column = 0; column < width; ++column) {
    const int bucket = BucketOf(column - bias.radius, buckets, spec.causal);
    for (int64_t head = 0; head < spec.heads; ++head) {
      bias.table[head * width + column] = buckets.table[head * buckets.buckets + bucket];
    }
  }
  return bias;
}

kernels::Bias MakeBias(const AttentionSpec& spec) {
  if (spec.bucketed_bias) return SpellOutBuckets(spec);
  if (spec.dense_bias) {
    return {.kind = kernels::BiasKind::kDense,
            .dense_dtype = spec.dense_bias->dtype,
            .dense_queries = spec.dense_bias->queries,
            .dense_keys = spec.dense_bias->keys};
  }
  if (spec.alibi_slopes.empty()) return {};
  return {.kind = kernels::BiasKind::kAlibi, .table = spec.alibi_slopes};
}

kernels::TokenRun ToTokenRun(const TokenRange& range) {
  return {static_cast<int32_t>(range.sequence), static_cast<int32_t>(range.row),
          static_cast<int32_t>(range.length)};
}

}  // namespace

HeadFormat::HeadFormat(const ValidSpec& spec, DeviceKind device)
    : dtype(spec->dtype),
      alignment(StrictestAlignment(spec->sage ? DeviceKind::kCuda : device, dtype)),
      qk_size(RoundUp(spec->head_size, alignment / SizeOf(dtype))),
      v_size(RoundUp(spec->v_head_size, alignment / SizeOf(dtype))),
      padded(qk_size != spec->head_size || v_size != spec->v_head_size) {}

kernels::BlockMaskShape ShapeOf(const std::optional<BlockMask>& mask) {
  if (!mask) return {};
  return {mask->block_size, mask->heads, static_cast<int32_t>(mask->query_blocks),
          static_cast<int32_t>(mask->key_blocks)};
}

kernels::AttentionProblem MakeProblem(const ValidSpec& spec, const HeadFormat& format,
                                      HeadRange heads) {
  return {.dtype = spec->dtype,
          .heads = heads.count,
          .first_head = heads.first,
          .heads_per_kv_head = spec->heads / spec->kv_heads,
          .head_size = format.qk_size,
          .v_head_size = format.v_size,
          .scale = static_cast<float>(1 / (std::sqrt(spec->head_size) * spec->q_scaling)),
          .softcap = spec->softcap,
          .mask = spec.mask(),
          .bias = MakeBias(*spec),
          .quantized = spec->sage.has_value(),
          .block_mask = ShapeOf(spec->block_mask)};
}

kernels::QuantizerJob MakeQuantizerJob(const ValidSpec& spec, const Layout& layout, int position) {
  kernels::QuantizerJob job = {.kv_lengths = spec->kv_lengths};
  if (layout.shards && layout.shards->masks_keys) {
    std::ranges::fill(job.kv_lengths, 0);
    for (const std::vector<TokenRange>& shard : layout.shards->keys) {
      for (const TokenRange& range : shard) job.kv_lengths[range.sequence] += range.length;
    }
  }
  if (const Sage sage = spec->sage.value_or(Sage{}); sage != Sage{}) {
    job.blocks = {sage.q_block, sage.k_block, sage.v_block};
  }
  for (const TokenRange& range : PositionShard(spec, Side::kQuery, layout, position)) {
    job.queries.push_back(ToTokenRun(range));
  }
  for (int32_t row = 0; const TokenRange& stored : StoredKeys(spec, layout, position)) {
    kernels::TokenRun& range = job.keys.emplace_back(ToTokenRun(stored));
    range.paged_row = std::exchange(range.row, row);
    row += range.length;
  }
  return job;
}

int64_t RingBytesPerKey(const ValidSpec& spec) {
  if (spec->sage) return HeadFormat(spec, DeviceKind::kCuda).PageBytes(1, 1);
  return (spec->head_size + spec->v_head_size) * SizeOf(spec->dtype);
}

}  // namespace ringattn::internal
