#include "ringattn/spec.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/invalid.h"
#include "base/status_macros.h"
#include "kernels/arithmetic.h"
#include "kernels/capabilities.h"
#include "ringattn/plan/kept_blocks.h"
#include "ringattn/plan/valid_spec.h"

namespace ringattn {
namespace {

static_assert(kMaxLength < kernels::kUnbounded);

// The entries of a bucketed bias once it is spelt out by offset: 256 MiB of fp32.
constexpr int64_t kMaxBiasEntries = int64_t{1} << 26;
constexpr int64_t kMaxInt = std::numeric_limits<int>::max();

absl::Status CheckRange(const std::string& field, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return absl::OkStatus();
  return Invalid(field, " is ", value, ", but must be from ", low, " to ", high);
}

absl::Status CheckDType(const std::string& field, DType dtype) {
  return CheckRange(field, static_cast<int>(dtype), 0, static_cast<int>(DType::kBF16));
}

absl::Status CheckTable(const std::string& field, std::span<const float> table, int64_t size,
                        const std::string& shape) {
  if (std::ssize(table) != size) {
    return Invalid(field, " has ", table.size(), " values, but ", shape, " is ", size);
  }
  for (size_t i = 0; i < table.size(); ++i) {
    if (!std::isfinite(table[i])) {
      return Invalid(field, "[", i, "] is ", table[i], ", but must be finite");
    }
  }
  return absl::OkStatus();
}

int64_t Longest(std::span<const int64_t> lengths) {
  return lengths.empty() ? 0 : *std::max_element(lengths.begin(), lengths.end());
}

absl::Status CheckHeads(const AttentionSpec& spec) {
  RETURN_IF_ERROR(CheckRange("heads", spec.heads, 1, kMaxHeads));
  if (spec.kv_heads < 0 || (spec.kv_heads > 0 && spec.heads % spec.kv_heads != 0)) {
    return Invalid("kv_heads is ", spec.kv_heads, ", but must divide heads, which is ", spec.heads);
  }
  RETURN_IF_ERROR(CheckRange("head_size", spec.head_size, 1, kernels::kMaxHeadSize));
  if (spec.v_head_size == 0) return absl::OkStatus();
  return CheckRange("v_head_size", spec.v_head_size, 1, kernels::kMaxHeadSize);
}

absl::Status CheckLengths(const std::string& field, std::span<const int64_t> lengths) {
  int64_t total = 0;
  for (size_t i = 0; i < lengths.size(); ++i) {
    if (lengths[i] < 0 || lengths[i] > kMaxLength) {
      return CheckRange(absl::StrCat(field, "[", i, "]"), lengths[i], 0, kMaxLength);
    }
    total += lengths[i];
  }
  return CheckRange(absl::StrCat("the sum of ", field), total, 0, kMaxTokens);
}

absl::Status CheckSequences(const AttentionSpec& spec) {
  if (spec.lengths.empty()) return Invalid("lengths has 0 entries, but a job needs a sequence");
  if (!spec.kv_lengths.empty() && spec.kv_lengths.size() != spec.lengths.size()) {
    return Invalid("kv_lengths has ", spec.kv_lengths.size(), " entries, but lengths has ",
                   spec.lengths.size());
  }
  RETURN_IF_ERROR(CheckLengths("lengths", spec.lengths));
  return CheckLengths("kv_lengths", spec.kv_lengths);
}

// Kernels divide by q_scaling and softcap, so neither may be so small that the result overflows.
absl::Status CheckScores(const AttentionSpec& spec) {
  if (!std::isnormal(spec.q_scaling) || spec.q_scaling < 0) {
    return Invalid("q_scaling is ", spec.q_scaling, ", but must be finite and above 0");
  }
  if (spec.softcap != 0 && (!std::isnormal(spec.softcap) || spec.softcap < 0)) {
    return Invalid("softcap is ", spec.softcap, ", but must be finite and above 0, or 0 for none");
  }
  if (spec.window && (spec.window->left < 0 || spec.window->right < 0)) {
    return Invalid("window is (", spec.window->left, ", ", spec.window->right,
                   "), but neither side may be negative");
  }
  return absl::OkStatus();
}

absl::Status CheckBucketedBias(const AttentionSpec& spec, const BucketedBias& bias) {
  // Half of each side's buckets hold one distance each, and the rest spread out to max_distance.
  const int buckets_per_exact = spec.causal ? 2 : 4;
  RETURN_IF_ERROR(CheckRange("bucketed_bias.buckets", bias.buckets, buckets_per_exact, kMaxInt));
  const int exact = bias.buckets / buckets_per_exact;
  if (bias.max_distance <= exact) {
    return Invalid("bucketed_bias.max_distance is ", bias.max_distance, ", but must be above ",
                   exact, " for ", bias.buckets, " buckets");
  }
  const int64_t radius = internal::BiasRadius(spec);
  if (spec.heads * (2 * radius + 1) > kMaxBiasEntries) {
    return Invalid("bucketed_bias.max_distance is ", bias.max_distance, ", but must be at most ",
                   (kMaxBiasEntries / spec.heads - 1) / 2, " for ", spec.heads, " heads");
  }
  return CheckTable("bucketed_bias.table", bias.table, int64_t{spec.heads} * bias.buckets,
                    "heads * buckets");
}

absl::Status CheckDenseBias(const AttentionSpec& spec, const DenseBias& bias) {
  RETURN_IF_ERROR(CheckDType("dense_bias.dtype", bias.dtype));
  const int64_t keys = Longest(spec.kv_lengths.empty() ? spec.lengths : spec.kv_lengths);
  RETURN_IF_ERROR(
      CheckRange("dense_bias.queries", bias.queries, Longest(spec.lengths), kMaxLength));
  RETURN_IF_ERROR(CheckRange("dense_bias.keys", bias.keys, keys, kMaxLength));
  if (bias.queries * bias.keys > (int64_t{1} << 56) / spec.heads) {
    return Invalid("dense_bias is [", spec.heads, ", ", bias.queries, ", ", bias.keys,
                   "], which is more than 2^56 values");
  }
  return absl::OkStatus();
}

absl::Status CheckBias(const AttentionSpec& spec) {
  const bool alibi = !spec.alibi_slopes.empty();
  if (spec.bucketed_bias && spec.dense_bias) {
    return Invalid("bucketed_bias and dense_bias are both set, but a job takes one bias");
  }
  if (alibi && (spec.bucketed_bias || spec.dense_bias)) {
    return Invalid("alibi_slopes and ", spec.dense_bias ? "dense_bias" : "bucketed_bias",
                   " are both set, but a job takes one bias");
  }
  if (alibi) return CheckTable("alibi_slopes", spec.alibi_slopes, spec.heads, "heads");
  if (spec.bucketed_bias) return CheckBucketedBias(spec, *spec.bucketed_bias);
  if (spec.dense_bias) return CheckDenseBias(spec, *spec.dense_bias);
  return absl::OkStatus();
}

int64_t MostKeys(const AttentionSpec& spec) {
  return Longest(spec.kv_lengths.empty() ? spec.lengths : spec.kv_lengths);
}

absl::Status CheckBlockMask(const AttentionSpec& spec, const BlockMask& mask) {
  RETURN_IF_ERROR(internal::CheckBlockSize(mask.block_size));
  const int64_t shape[] = {mask.heads, mask.query_blocks, mask.key_blocks};
  RETURN_IF_ERROR(internal::CheckMaskShape(spec, mask.block_size, shape));
  const int64_t blocks = mask.heads * mask.query_blocks * mask.key_blocks;
  if (mask.kept && std::ssize(*mask.kept) != blocks) {
    return Invalid("block_mask.kept has ", mask.kept->size(), " values, but its shape has ",
                   blocks);
  }
  return absl::OkStatus();
}

absl::Status CheckSage(const std::optional<Sage>& sage) {
  if (!sage || *sage == Sage{}) return absl::OkStatus();
  if (std::min({sage->q_block, sage->k_block, sage->v_block}) > 0) return absl::OkStatus();
  return Invalid("sage's blocks are (", sage->q_block, ", ", sage->k_block, ", ", sage->v_block,
                 "), but must all be above 0, or all be 0 for the library's own scheme");
}

}  // namespace

absl::Status Validate(const AttentionSpec& spec) {
  RETURN_IF_ERROR(CheckDType("dtype", spec.dtype));
  RETURN_IF_ERROR(CheckHeads(spec));
  RETURN_IF_ERROR(CheckSequences(spec));
  RETURN_IF_ERROR(CheckScores(spec));
  RETURN_IF_ERROR(CheckSage(spec.sage));
  if (spec.block_mask) RETURN_IF_ERROR(CheckBlockMask(spec, *spec.block_mask));
  return CheckBias(spec);
}

std::string_view Name(Strategy strategy) {
  constexpr std::string_view kNames[] = {"auto", "ring", "ulysses", "hybrid"};
  return kNames[static_cast<int>(strategy)];
}

std::string_view Name(TransportKind kind) {
  constexpr std::string_view kNames[] = {"auto", "nccl", "peer-copy", "gloo"};
  return kNames[static_cast<int>(kind)];
}

namespace internal {

absl::StatusOr<ValidSpec> ValidSpec::From(AttentionSpec spec) {
  return From(std::move(spec), nullptr);
}

absl::StatusOr<ValidSpec> ValidSpec::From(AttentionSpec spec,
                                          std::shared_ptr<const KeptBlocks> kept) {
  RETURN_IF_ERROR(Validate(spec));
  if (spec.kv_heads == 0) spec.kv_heads = spec.heads;
  if (spec.v_head_size == 0) spec.v_head_size = spec.head_size;
  if (spec.kv_lengths.empty()) spec.kv_lengths = spec.lengths;
  absl::StatusOr<ValidSpec> valid = ValidSpec(std::move(spec));
  if (const std::optional<BlockMask>& mask = valid->spec_.block_mask; !kept && mask && mask->kept) {
    std::string bits = KeptBlocks::Pack(*mask->kept, mask->key_blocks);
    kept = std::make_shared<const KeptBlocks>(*valid, std::move(bits));
  }
  valid->kept_blocks_ = std::move(kept);
  return valid;
}

kernels::Mask ValidSpec::mask() const {
  kernels::Mask mask;
  if (spec_.window) {
    mask.left = std::min<int64_t>(spec_.window->left, kernels::kUnbounded);
    mask.right = std::min<int64_t>(spec_.window->right, kernels::kUnbounded);
  }
  if (spec_.causal) mask.right = 0;
  return mask;
}

absl::Status CheckBlockSize(int size) {
  if (size == 64 || size == 128) return absl::OkStatus();
  return Invalid("block_size is ", size, ", but must be 64 or 128");
}

std::string WantedMaskShape(const AttentionSpec& spec, int block_size) {
  const int64_t queries = Longest(spec.lengths);
  const int64_t keys = MostKeys(spec);
  return absl::StrCat("[", spec.heads, spec.heads == 1 ? "" : " or 1", ", ",
                      CeilDiv(queries, block_size), ", ", CeilDiv(keys, block_size), "] for ",
                      queries, " queries and ", keys, " keys in blocks of ", block_size);
}

absl::Status CheckMaskShape(const AttentionSpec& spec, int block_size,
                            absl::Span<const int64_t> shape) {
  if (shape.size() == 3 && (shape[0] == 1 || shape[0] == spec.heads) &&
      shape[1] == CeilDiv(Longest(spec.lengths), block_size) &&
      shape[2] == CeilDiv(MostKeys(spec), block_size)) {
    return absl::OkStatus();
  }
  constexpr size_t kMostShown = 8;
  const auto shown = shape.first(std::min(shape.size(), kMostShown));
  return Invalid("block_mask is [", absl::StrJoin(shown, ", "),
                 shown.size() < shape.size() ? ", ..." : "", "], but must be ",
                 WantedMaskShape(spec, block_size));
}

int BiasRadius(const AttentionSpec& spec) {
  const int64_t longest = std::max({Longest(spec.lengths), Longest(spec.kv_lengths), int64_t{1}});
  return std::min<int64_t>(spec.bucketed_bias->max_distance, longest);
}

}  // namespace internal
}  // namespace ringattn
