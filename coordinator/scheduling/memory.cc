#include "coordinator/scheduling/memory.h"

#include <algorithm>

#include "coordinator/requests/encode_request.h"
#include "ringattn/plan/context_plan.h"
#include "ringattn/plan/workspace.h"

namespace ringattn::coordinator {
namespace {

using internal::Layout;
using internal::ValidSpec;

// For the alignment of a job's handful of tensors.
constexpr int64_t kSlackBytes = 4096;

int64_t RowsOn(const std::vector<int64_t>& lengths, const Layout& layout, int rank) {
  return internal::CountRows(internal::ShardOf(lengths, layout, rank));
}

// Of a rank's inputs and results.
int64_t TensorBytes(const ValidSpec& spec, int64_t queries, int64_t keys) {
  const int64_t head_bytes = (spec->head_size + spec->v_head_size) * SizeOf(spec->dtype);
  const auto& bias = spec->dense_bias;
  return queries * spec->heads * (head_bytes + SizeOf(DType::kF32)) +
         keys * spec->kv_heads * head_bytes + kSlackBytes +
         (bias ? spec->heads * bias->queries * bias->keys * SizeOf(bias->dtype) : 0);
}

int64_t EncodeBytes(const Job& job, const ValidSpec& spec, const Layout& layout, int rank) {
  const internal::ServedModel& model = *job.model;
  const int64_t rows = RowsOn(spec->lengths, layout, rank);
  const int64_t state_bytes =
      rows * model.description().width() * SizeOf(spec->dtype) + kSlackBytes;
  int64_t bytes = model.fixed_bytes() + model.bytes_per_token() * rows +
                  job.extent.copied_states * state_bytes +
                  model.bytes_per_sequence() * std::ssize(spec->lengths) * layout.mesh.ranks();
  // A pass keeps an executor for each kind. They differ only in their windows, so lengths that suit
  // one suit all.
  for (const internal::LayerKind& kind : model.layer_kinds()) {
    bytes += internal::ExecutorBytes(LayerSpec(kind, spec->lengths, spec->sage).value_or(spec),
                                     layout, rank, /*strided=*/true);
  }
  return bytes;
}

int64_t BytesOn(int rank, const Job& job, const ValidSpec& spec, const Layout& layout,
                DeviceKind device) {
  if (job.kind == Job::Kind::kEncode) return EncodeBytes(job, spec, layout, rank);
  if (job.kind == Job::Kind::kAttend) {
    return TensorBytes(spec, RowsOn(spec->lengths, layout, rank),
                       RowsOn(spec->kv_lengths, layout, rank)) +
           internal::ExecutorBytes(spec, layout, rank, /*strided=*/false);
  }
  const internal::Paging paging(job.context_tokens, layout.mesh.ranks());
  if (job.kind == Job::Kind::kAttendContext) {
    return TensorBytes(spec, internal::QueriesOn(spec, paging.ranks(), rank).length, 0) +
           internal::ContextExecutorBytes(spec, paging, rank, device);
  }
  // K and V as a context keeps them, which is no less than a client sends.
  const int64_t rows =
      paging.RowsOn(rank, job.position + spec->kv_lengths[0]) - paging.RowsOn(rank, job.position);
  const internal::HeadFormat format(spec, device);
  return format.QkBytes(rows, spec->kv_heads) + format.VBytes(rows, spec->kv_heads) + kSlackBytes;
}

}  // namespace

Memory MemoryOf(const Job& job, const ValidSpec& spec, const Layout& layout, DeviceKind device) {
  const int ranks = layout.mesh.ranks();
  Memory memory;
  for (int rank = 0; rank < ranks; ++rank) {
    if (job.ring_share > 0 && rank != job.ring_rank) continue;
    memory.bytes = std::max(memory.bytes, BytesOn(rank, job, spec, layout, device));
  }
  if (ranks == 1) return memory;
  if (!job.has_context()) memory.inbox_bytes = internal::InboxBytes(spec, layout, device);
  if (job.kind == Job::Kind::kAttendContext) {
    memory.inbox_bytes = DescribeContextWorkspace(spec, {spec, device}, ranks, 1).inbox_bytes;
  }
  return memory;
}

}  // namespace ringattn::coordinator
