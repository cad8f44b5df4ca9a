#include "ringattn/context_executor.h"

#include <algorithm>
#include <utility>

#include "base/status_macros.h"
#include "kernels/dispatch.h"
#include "ringattn/paced_kernel.h"

namespace ringattn::internal {

absl::Status CopyPadded(kernels::Device& device, DType dtype, int64_t rows, int64_t heads,
                        ConstRows from, int size, void* to, int padded_size) {
  if (rows == 0) return absl::OkStatus();
  if (from.stride == 0) from.stride = heads * size;
  return device.CopyHeads({.dtype = dtype,
                           .rows = rows,
                           .heads = static_cast<int>(heads),
                           .from = from,
                           .from_size = size,
                           .to = {to, heads * padded_size},
                           .to_size = padded_size});
}

absl::StatusOr<KeyStore> KeyStore::Create(kernels::Device& device, const ValidSpec& spec, int ranks,
                                          int rank) {
  KeyStore store(device, spec, ranks, rank);
  const int64_t rows = std::max<int64_t>(store.RowsOf(0, spec->kv_lengths[0]).length, 1);
  ASSIGN_OR_RETURN(store.k_, device.Allocate(store.format_.QkBytes(rows, spec->kv_heads)));
  ASSIGN_OR_RETURN(store.v_, device.Allocate(store.format_.VBytes(rows, spec->kv_heads)));
  return store;
}

RowRun KeyStore::RowsOf(int64_t begin, int64_t end) const {
  const int64_t first = paging_.RowsOn(rank_, begin);
  return {first, paging_.RowsOn(rank_, end) - first};
}

absl::Status KeyStore::Write(RowRun rows, const void* k, const void* v) {
  const int heads = spec_->kv_heads;
  if (format_.QkBytes(rows.end(), heads) > k_.size()) {
    return absl::InternalError("the tokens do not fit their context");
  }
  RETURN_IF_ERROR(CopyPadded(device_, spec_->dtype, rows.length, heads, {k}, spec_->head_size,
                             k_.data() + format_.QkBytes(rows.row, heads), format_.qk_size));
  return CopyPadded(device_, spec_->dtype, rows.length, heads, {v}, spec_->v_head_size,
                    v_.data() + format_.VBytes(rows.row, heads), format_.v_size);
}

kernels::Operands KeyStore::Read(int64_t tokens) const {
  const int64_t heads = spec_->kv_heads;
  return {.k = {k_.data(), heads * format_.qk_size},
          .v = {v_.data(), heads * format_.v_size},
          .key_rows = paging_.RowsOn(rank_, tokens)};
}

absl::StatusOr<std::unique_ptr<ContextExecutor>> ContextExecutor::Create(
    kernels::Device& device, Group group, const ValidSpec& spec, ContextPlan plan,
    const ContextOptions& options) {
  const int ranks = group.size();
  Pacer* const pacer = group.pacer;
  const HeadFormat format(spec, device.info().kind);
  const kernels::BlockSchedule schedule = SplitKeys(
      spec, plan,
      options.processors > 0 ? options.processors : std::max(device.info().processors, 1));
  const kernels::AttentionProblem problem = MakePartialProblem(spec, format);
  ASSIGN_OR_RETURN(KernelKind kind,
                   kernels::ChooseKernel(device, problem, schedule, options.kernel));
  if (plan.brought) {
    ASSIGN_OR_RETURN(kind, kernels::ChooseKernel(device, problem, *plan.brought, kind));
  }
  const int splits = static_cast<int>(schedule.queries.size() / plan.segments.size());
  const ContextWorkspace space = DescribeContextWorkspace(spec, format, plan, splits);

  // One rank alone is not bound by the size of a transport's fixed inbox.
  ASSIGN_OR_RETURN(Exchange exchange,
                   Exchange::Create(device, ranks > 1 ? std::move(group) : Group(),
                                    space.inbox_bytes, int64_t{2} * ranks));
  std::unique_ptr<ContextExecutor> executor(
      new ContextExecutor(device, spec, std::move(plan), kind, splits, space, std::move(exchange)));
  if (executor->plan_.query_rows() == 0) return executor;
  ASSIGN_OR_RETURN(executor->scratch_, device.Allocate(space.scratch_bytes));
  ASSIGN_OR_RETURN(executor->kernel_,
                   PreparePacedAttention(device, pacer, kind, problem, schedule));
  if (const auto& brought = executor->plan_.brought) {
    ASSIGN_OR_RETURN(executor->brought_kernel_,
                     PreparePacedAttention(device, pacer, kind, problem, *brought));
  }
  return executor;
}

ContextExecutor::ContextExecutor(kernels::Device& device, const ValidSpec& spec, ContextPlan plan,
                                 KernelKind kind, int splits, const ContextWorkspace& space,
                                 Exchange exchange)
    : device_(device),
      spec_(spec),
      format_(spec, device.info().kind),
      plan_(std::move(plan)),
      kind_(kind),
      splits_(splits),
      space_(space),
      exchange_(std::move(exchange)) {}

absl::Status ContextExecutor::Run(const AttentionTensors& tensors,
                                  const kernels::Operands& resident) {
  if (kernel_ == nullptr) return absl::OkStatus();
  absl::Status status = RunStages(tensors, resident);
  if (!status.ok()) exchange_.Abandon();
  return status;
}

// Partial results stay in fp32 through both merges, so the output is rounded once.
absl::Status ContextExecutor::RunStages(const AttentionTensors& tensors,
                                        const kernels::Operands& resident) {
  RETURN_IF_ERROR(GatherQueries(tensors.q));
  RETURN_IF_ERROR(AttendToResidentKeys(resident, tensors.dense_bias));
  if (plan_.brought) RETURN_IF_ERROR(AttendToBroughtKeys(tensors));
  kernels::PartialResults partials = {.parts = splits_ + (plan_.brought ? 1 : 0),
                                      .rows = plan_.query_rows(),
                                      .heads = spec_->heads,
                                      .part_out = Scratch(space_.of_splits.out),
                                      .part_lse = Scratch(space_.of_splits.lse),
                                      .part_size = format_.v_size,
                                      .size = spec_->v_head_size};
  if (ranks_ > 1) {
    partials.out = Scratch(space_.merged.out);
    partials.lse = Scratch(space_.merged.lse);
    RETURN_IF_ERROR(device_.Merge(partials));
    RETURN_IF_ERROR(ReturnPartials());
    partials.parts = ranks_;
    partials.rows = QueriesOf(rank_).length;
    partials.part_out = Inbox(space_.of_ranks.out);
    partials.part_lse = Inbox(space_.of_ranks.lse);
    partials.part_size = spec_->v_head_size;
  }
  partials.dtype = spec_->dtype;
  partials.out = tensors.out.data;
  partials.lse = tensors.lse;
  return partials.rows > 0 ? device_.Merge(partials) : absl::OkStatus();
}

absl::Status ContextExecutor::GatherQueries(ConstRows own) {
  const auto bytes = [&](int64_t rows) { return format_.QkBytes(rows, spec_->heads); };
  const RowRun rows = QueriesOf(rank_);
  const int64_t offset = space_.queries + bytes(rows.row);
  RETURN_IF_ERROR(CopyPadded(device_, spec_->dtype, rows.length, spec_->heads, own,
                             spec_->head_size, exchange_.inbox(offset), format_.qk_size));
  for (int peer = 0; peer < ranks_; ++peer) {
    if (peer == rank_) continue;
    const RowRun theirs = QueriesOf(peer);
    exchange_.AddSend(peer, exchange_.inbox(offset), bytes(rows.length), offset);
    exchange_.AddReceive(peer, space_.queries + bytes(theirs.row), bytes(theirs.length));
  }
  return Trade();
}

absl::Status ContextExecutor::AttendToResidentKeys(const kernels::Operands& resident,
                                                   const void* dense_bias) {
  const std::byte* queries = exchange_.inbox(space_.queries);
  if (splits_ > 1) {
    std::byte* copies = scratch_.data() + space_.query_copies;
    const int64_t bytes = format_.QkBytes(plan_.query_rows(), spec_->heads);
    RETURN_IF_ERROR(device_.Copy(copies, queries, bytes));
    for (int made = 1; made < splits_; made *= 2) {
      RETURN_IF_ERROR(
          device_.Copy(copies + made * bytes, copies, std::min(made, splits_ - made) * bytes));
    }
    queries = copies;
  }
  kernels::Operands operands = Complete(resident, queries, 0);
  operands.dense_bias = dense_bias;
  return kernel_->Run(0, operands);
}

absl::Status ContextExecutor::AttendToBroughtKeys(const AttentionTensors& tensors) {
  const int64_t rows = QueriesOf(rank_).length;
  const int64_t heads = spec_->kv_heads;
  std::byte* k = scratch_.data() + space_.brought_k;
  std::byte* v = scratch_.data() + space_.brought_v;
  RETURN_IF_ERROR(CopyPadded(device_, spec_->dtype, rows, heads, tensors.k, spec_->head_size, k,
                             format_.qk_size));
  RETURN_IF_ERROR(CopyPadded(device_, spec_->dtype, rows, heads, tensors.v, spec_->v_head_size, v,
                             format_.v_size));
  const kernels::Operands keys = {
      .k = {k, heads * format_.qk_size}, .v = {v, heads * format_.v_size}, .key_rows = rows};
  return brought_kernel_->Run(0, Complete(keys, exchange_.inbox(space_.queries), splits_));
}

kernels::Operands ContextExecutor::Complete(kernels::Operands keys, const std::byte* queries,
                                            int first) const {
  const int64_t heads = spec_->heads;
  const int64_t before = first * plan_.query_rows() * heads;
  keys.q = {queries, heads * format_.qk_size};
  keys.out = {Scratch(space_.of_splits.out) + before * format_.v_size, heads * format_.v_size};
  keys.lse = Scratch(space_.of_splits.lse) + before;
  return keys;
}

// Each rank gets [ranks, its queries, ...] of both tensors.
absl::Status ContextExecutor::ReturnPartials() {
  const int64_t own_rows = QueriesOf(rank_).length;
  const auto add = [&](int64_t from, int64_t to, int64_t row_bytes) -> absl::Status {
    for (int peer = 0; peer < ranks_; ++peer) {
      const RowRun theirs = QueriesOf(peer);
      const std::byte* data = scratch_.data() + from + theirs.row * row_bytes;
      const int64_t bytes = theirs.length * row_bytes;
      if (peer != rank_) {
        exchange_.AddSend(peer, data, bytes, to + rank_ * bytes);
        exchange_.AddReceive(peer, to + peer * own_rows * row_bytes, own_rows * row_bytes);
      } else if (bytes > 0) {
        RETURN_IF_ERROR(device_.Copy(exchange_.inbox(to + rank_ * bytes), data, bytes));
      }
    }
    return absl::OkStatus();
  };
  const int64_t lse_bytes = LseBytes(1, spec_->heads);
  RETURN_IF_ERROR(add(space_.merged.out, space_.of_ranks.out, lse_bytes * spec_->v_head_size));
  RETURN_IF_ERROR(add(space_.merged.lse, space_.of_ranks.lse, lse_bytes));
  return Trade();
}

absl::Status ContextExecutor::Trade() {
  RETURN_IF_ERROR(exchange_.Start());
  return exchange_.Finish();
}

}  // namespace ringattn::internal
