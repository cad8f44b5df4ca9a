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

// What one pass needs beside its attention.
int64_t PassBytes(const Job& job, const std::vector<int64_t>& lengths, const Layout& layout,
                  int rank, int copied_states) {
  const internal::ServedModel& model = *job.model;
  const int64_t rows = RowsOn(lengths, layout, rank);
  const int64_t state_bytes =
      rows * model.description().width() * SizeOf(job.spec->dtype) + kSlackBytes;
  return model.fixed_bytes() + model.bytes_per_token() * rows + copied_states * state_bytes +
         model.bytes_per_chunk_token() * std::min(rows, model.chunk_tokens()) +
         model.bytes_per_sequence() * std::ssize(lengths) * layout.mesh.ranks();
}

int64_t EncodeBytes(const Job& job, const ValidSpec& spec, const Layout& layout, int rank) {
  int64_t bytes =
      PassBytes(job, spec->lengths, layout, rank, job.followers ? 0 : job.extent.copied_states);
  // A pass keeps an executor for each kind. They differ only in their windows, so lengths that suit
  // one suit all.
  for (const internal::LayerKind& kind : job.model->layer_kinds()) {
    bytes += internal::ExecutorBytes(LayerSpec(kind, spec->lengths, spec->sage).value_or(spec),
                                     layout, rank, /*strided=*/true);
  }
  return bytes;
}

// Of a prefix's K and V, and of the pass that follows them.
Memory FollowersMemory(const Job& job, const Layout& layout, int rank, DeviceKind device) {
  const Followers& inputs = *job.followers;
  const int ranks = layout.mesh.ranks();
  const int depth = inputs.found ? inputs.found_layers : job.extent.layers;
  const std::vector<TokenRange> shard = internal::ShardOf(job.spec->lengths, layout, rank);
  Memory memory = {PassBytes(job, inputs.lengths, internal::FollowerLayout(inputs.lengths, ranks),
                             rank, job.extent.copied_states)};
  for (const internal::LayerKind& kind : job.model->layer_kinds()) {
    const ValidSpec spec = LayerSpec(kind, inputs.lengths).value_or(job.spec);
    const internal::HeadFormat format(spec, device);
    const auto kept = internal::KeptKeys(shard, job.spec->lengths[0], spec.mask());
    const int64_t rows = std::max<int64_t>(internal::CountRows(kept), 1);
    const auto plan = PlanFollowers(spec, inputs.position, kept, ranks, rank);
    memory.bytes += (depth > 0 ? std::min(depth, kind.layers()) : kind.layers()) *
                        (format.QkBytes(rows, spec->kv_heads) +
                         format.VBytes(rows, spec->kv_heads) + kSlackBytes) +
                    ContextExecutorBytes(spec, plan, device);
    memory.inbox_bytes = DescribeContextWorkspace(spec, format, plan, 1).inbox_bytes;
  }
  return memory;
}

Memory PrefixedMemory(const Job& job, const ValidSpec& spec, const Layout& layout,
                      DeviceKind device) {
  const int ranks = layout.mesh.ranks();
  const bool computes = !job.followers->found;
  Memory most = {.inbox_bytes = computes ? internal::InboxBytes(spec, layout, device) : 0};
  for (int rank = 0; rank < ranks; ++rank) {
    const Memory own = FollowersMemory(job, layout, rank, device);
    most.bytes =
        std::max(most.bytes, own.bytes + (computes ? EncodeBytes(job, spec, layout, rank) : 0));
    most.inbox_bytes = ranks > 1 ? std::max(most.inbox_bytes, own.inbox_bytes) : 0;
  }
  return most;
}

int64_t BytesOn(int rank, const Job& job, const ValidSpec& spec, const Layout& layout,
                DeviceKind device) {
  if (job.kind == Job::Kind::kEncode) return EncodeBytes(job, spec, layout, rank);
  if (job.kind == Job::Kind::kAttend) {
    const auto rows = [&](internal::Side side) {
      return internal::CountRows(internal::ShardOf(spec, side, layout, rank));
    };
    return TensorBytes(spec, rows(internal::Side::kQuery), rows(internal::Side::kKey)) +
           internal::ExecutorBytes(spec, layout, rank, /*strided=*/false);
  }
  const internal::Paging paging(job.context_tokens, layout.mesh.ranks());
  if (job.kind == Job::Kind::kAttendContext) {
    return TensorBytes(spec, internal::QueriesOn(spec, paging.ranks(), rank).length, 0) +
           internal::ContextExecutorBytes(spec, PlanContext(spec, paging, rank), device);
  }
  // K and V as a context keeps them, which is no less than a client sends.
  const int64_t rows =
      paging.RowsOn(rank, job.position + spec->kv_lengths[0]) - paging.RowsOn(rank, job.position);
  const internal::HeadFormat format(spec, device);
  return format.QkBytes(rows, spec->kv_heads) + format.VBytes(rows, spec->kv_heads) + kSlackBytes;
}

}  // namespace

Memory MemoryOf(const Job& job, const ValidSpec& spec, const Layout& layout, DeviceKind device) {
  if (job.followers) return PrefixedMemory(job, spec, layout, device);
  const int ranks = layout.mesh.ranks();
  Memory memory;
  for (int rank = 0; rank < ranks; ++rank) {
    if (job.ring_share > 0 && rank != job.ring_rank) continue;
    memory.bytes = std::max(memory.bytes, BytesOn(rank, job, spec, layout, device));
  }
  if (ranks == 1) return memory;
  if (!job.has_context()) memory.inbox_bytes = internal::InboxBytes(spec, layout, device);
  if (job.kind == Job::Kind::kAttendContext) {
    const auto plan = PlanContext(spec, {job.context_tokens, ranks}, 0);
    memory.inbox_bytes = DescribeContextWorkspace(spec, {spec, device}, plan, 1).inbox_bytes;
  }
  return memory;
}

}  // namespace ringattn::coordinator
