#include "coordinator/scheduling/demands.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "daemon/wire.h"
#include "ringattn/plan/workspace.h"

namespace ringattn::coordinator {
namespace {

// For the alignment of a job's handful of tensors.
constexpr int64_t kSlackBytes = 4096;

int64_t Sum(const std::vector<int64_t>& lengths) {
  return std::reduce(lengths.begin(), lengths.end());
}

int64_t RowsOn(const std::vector<int64_t>& lengths, const internal::Layout& layout, int rank) {
  return internal::CountRows(internal::ShardOf(lengths, layout, rank));
}

// A model's kinds differ only in their windows, so lengths that suit one suit all.
absl::StatusOr<internal::ValidSpec> KindSpec(const internal::LayerKind& kind,
                                             std::vector<int64_t> lengths,
                                             const std::optional<Sage>& sage = {}) {
  AttentionSpec spec = daemon::FromProto(kind.attention(), DType::kF32);
  spec.sage = sage;
  spec.lengths = std::move(lengths);
  return internal::ValidSpec::From(std::move(spec));
}

}  // namespace

Work AttendWork(const internal::ValidSpec& spec) {
  return {AttentionFlops(spec), Sum(spec->lengths)};
}

int64_t AttendBytes(const internal::ValidSpec& spec, const internal::Layout& layout, int rank) {
  const int64_t head_bytes = (spec->head_size + spec->v_head_size) * SizeOf(spec->dtype);
  int64_t bytes =
      RowsOn(spec->lengths, layout, rank) * spec->heads * (head_bytes + SizeOf(DType::kF32)) +
      RowsOn(spec->kv_lengths, layout, rank) * spec->kv_heads * head_bytes;
  if (const auto& bias = spec->dense_bias) {
    bytes += spec->heads * bias->queries * bias->keys * SizeOf(bias->dtype);
  }
  return bytes + kSlackBytes + internal::ExecutorBytes(spec, layout, rank, /*strided=*/false);
}

absl::StatusOr<internal::ValidSpec> EncodeSpec(const internal::ServedModel& model,
                                               std::vector<int64_t> lengths) {
  if (model.layer_kinds().empty()) return absl::InternalError("the workers' model has no layer");
  return KindSpec(model.layer_kinds(0), std::move(lengths));
}

Work EncodeWork(const internal::ServedModel& model, const internal::ValidSpec& spec) {
  double flops = model.flops_per_token() * Sum(spec->lengths);
  for (const internal::LayerKind& kind : model.layer_kinds()) {
    flops += kind.layers() * AttentionFlops(KindSpec(kind, spec->lengths).value_or(spec));
  }
  // Short sequences gain more from batches side by side than from a ring, so the longest counts.
  return {flops, std::ranges::max(spec->lengths), model.layers()};
}

int64_t EncodeBytes(const internal::ServedModel& model, const internal::ValidSpec& spec,
                    const internal::Layout& layout, int rank) {
  int64_t bytes = model.fixed_bytes() +
                  model.bytes_per_token() * RowsOn(spec->lengths, layout, rank) +
                  model.bytes_per_sequence() * std::ssize(spec->lengths) * layout.mesh.ranks();
  // A pass keeps an executor for each kind.
  for (const internal::LayerKind& kind : model.layer_kinds()) {
    bytes += internal::ExecutorBytes(KindSpec(kind, spec->lengths, spec->sage).value_or(spec),
                                     layout, rank,
                                     /*strided=*/true);
  }
  return bytes;
}

}  // namespace ringattn::coordinator
