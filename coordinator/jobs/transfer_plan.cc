#include "coordinator/jobs/transfer_plan.h"

#include <algorithm>
#include <vector>

namespace ringattn::coordinator {
namespace {

using Role = InputTensor::Role;
using Pairs = std::vector<int64_t>;  // As TensorRows.runs.

// It keeps a plan within the 4 MiB that gRPC clients accept by default.
constexpr size_t kMaxRuns = size_t{1} << 16;

// By rank, and last the padding.
std::vector<Pairs> SortRuns(const std::vector<Run>& runs, int ranks) {
  std::vector<Pairs> sorted(ranks + 1);
  int64_t row = 0;
  for (const Run& run : runs) {
    Pairs& pairs = sorted[run.rank == kPadding ? ranks : run.rank];
    pairs.insert(pairs.end(), {row, run.count});
    row += run.count;
  }
  return sorted;
}

v1::TensorRows WholeRows(const std::string& tensor, int64_t row_bytes, const Pairs& runs) {
  v1::TensorRows rows;
  rows.set_tensor(tensor);
  rows.set_stride(row_bytes);
  rows.set_row_bytes(row_bytes);
  rows.mutable_runs()->Add(runs.begin(), runs.end());
  return rows;
}

void AddInputs(const AttendJob& job, const Pairs& queries, const Pairs& keys, v1::RankPlan& plan) {
  const AttentionSpec& spec = *job.spec;
  const int64_t element = SizeOf(spec.dtype);
  *plan.add_inputs() = WholeRows("q", element * spec.heads * spec.head_size, queries);
  *plan.add_inputs() = WholeRows("k", element * spec.kv_heads * spec.head_size, keys);
  *plan.add_inputs() = WholeRows("v", element * spec.kv_heads * spec.v_head_size, keys);
  for (const InputTensor& input : job.inputs) {
    for (int third = 0; input.role == Role::kQkv && third < 3; ++third) {
      v1::TensorRows& rows = *plan.mutable_inputs(third);
      rows.set_tensor(input.name);
      rows.set_offset(third * rows.row_bytes());
      rows.set_stride(3 * rows.row_bytes());
    }
    if (input.role == Role::kBias && input.bytes > 0) {
      *plan.add_inputs() = WholeRows(input.name, input.bytes, {0, 1});
    }
  }
}

}  // namespace

v1::TransferPlan PlanTransfers(const AttendJob& job, const std::vector<Run>& keys,
                               const internal::Layout& layout) {
  const AttentionSpec& spec = *job.spec;
  v1::TransferPlan plan;
  *plan.mutable_results() = job.results;
  const std::vector<Run> query_runs = RowOwners(spec.lengths, job.padded_queries, layout);
  if (std::max(query_runs.size(), keys.size()) > kMaxRuns) return plan;

  const int ranks = layout.mesh.ranks();
  const std::vector<Pairs> queries = SortRuns(query_runs, ranks);
  const std::vector<Pairs> own_keys = SortRuns(keys, ranks);
  for (int rank = 0; rank <= ranks; ++rank) {
    if (rank < ranks) AddInputs(job, queries[rank], own_keys[rank], *plan.add_ranks());
    auto& results =
        rank < ranks ? *plan.mutable_ranks(rank)->mutable_outputs() : *plan.mutable_padding();
    results.Add(
        WholeRows("out", SizeOf(spec.dtype) * spec.heads * spec.v_head_size, queries[rank]));
    results.Add(WholeRows("lse", SizeOf(DType::kF32) * spec.heads, queries[rank]));
  }
  return plan;
}

std::string DataHost(const daemon::Address& coordinator, const std::string& rank) {
  if (coordinator.IsLoopback()) {
    return coordinator.host == "localhost" ? "127.0.0.1" : coordinator.host;
  }
  return daemon::Address{.host = rank}.IsLoopback() ? coordinator.host : rank;
}

}  // namespace ringattn::coordinator
