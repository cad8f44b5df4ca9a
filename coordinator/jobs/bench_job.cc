#include <algorithm>
#include <cmath>

#include "base/status_macros.h"
#include "coordinator/jobs/attempt.h"
#include "coordinator/jobs/jobs.h"
#include "coordinator/requests/bench_request.h"
#include "coordinator/requests/request_limits.h"
#include "coordinator/scheduling/demands.h"
#include "daemon/wire.h"

namespace ringattn::coordinator {
namespace {

using internal::ValidSpec;

absl::StatusOr<ValidSpec> EncodeSpec(const internal::EncodeBench& bench,
                                     const internal::ServedModel& model) {
  RETURN_IF_ERROR(CheckRange("batch", bench.batch(), 1, kMaxSequences));
  RETURN_IF_ERROR(CheckRange("tokens", bench.tokens(), 1,
                             std::min(model.description().max_tokens(), kMaxEncodeTokens)));
  RETURN_IF_ERROR(
      CheckRange("batch * tokens", bench.batch() * bench.tokens(), 1, kMaxEncodeTokens));
  return coordinator::EncodeSpec(model, std::vector<int64_t>(bench.batch(), bench.tokens()));
}

void Summarise(const std::vector<internal::Computed>& ranks, internal::BenchResult& result) {
  double flops = 0;
  for (const internal::Computed& rank : ranks) {
    const internal::Measurement& measured = rank.measurement();
    flops += measured.flops();
    if (!measured.trace().empty()) result.add_traces(measured.trace());
    result.set_error(std::max(result.error(), measured.error()));
    if (measured.median_ms() < result.ms()) continue;
    result.set_ms(measured.median_ms());
    result.set_min_ms(measured.min_ms());
    result.set_max_ms(measured.max_ms());
    result.set_calls(measured.calls());
  }
  if (result.ms() > 0) result.set_tflops(flops / result.ms() / 1e9);
}

}  // namespace

absl::StatusOr<v1::Report> RunBench(Cluster& cluster, const std::string& id,
                                    const internal::BenchRequest& request,
                                    internal::BenchResult& result, const CancelCheck& cancelled) {
  const int ranks = cluster.membership.expected_ranks();
  RETURN_IF_ERROR(CheckExecution(request.execution(), ranks));
  if (std::isnan(request.seconds()) || request.seconds() < 0 ||
      request.seconds() > kMaxBenchSeconds) {
    return Invalid("seconds is ", request.seconds(), ", but must be from 0 to ", kMaxBenchSeconds);
  }
  if (request.job_case() == internal::BenchRequest::JOB_NOT_SET) return Invalid("job is unset");
  const int share = request.attend().ring_share();
  v1::Execution execution = request.execution();
  if (share > 0 && execution.cp_size() > 1) {
    return Invalid("cp_size is ", execution.cp_size(), ", but ring_share runs on one rank");
  }
  if (execution.cp_size() == 0) execution.set_cp_size(share > 0 ? 1 : ranks);

  std::shared_ptr<const internal::ServedModel> model;
  if (request.has_encode()) {
    ASSIGN_OR_RETURN(model, cluster.membership.model());
  }
  ASSIGN_OR_RETURN(const ValidSpec spec,
                   model ? EncodeSpec(request.encode(), *model) : BenchSpec(request.attend()));

  internal::Task task;
  internal::BenchTask& bench = *task.mutable_bench();
  bench.set_seconds(request.seconds() > 0 ? request.seconds() : 1);
  bench.set_ring_share(share > 0);
  bench.set_ring_rank(request.attend().ring_rank());
  bench.set_trace(request.attend().trace());
  if (model) {
    bench.mutable_encode()->mutable_lengths()->Add(spec->lengths.begin(), spec->lengths.end());
  } else {
    *bench.mutable_attend() = daemon::ToProto(*spec);
  }

  const auto bytes = [&](const ValidSpec& job, const internal::Layout& layout, int rank) {
    if (model) return EncodeBytes(*model, job, layout, rank);
    return AttendBytes(job, layout, share > 0 ? bench.ring_rank() : rank);
  };
  const Work work = model ? EncodeWork(*model, spec) : AttendWork(spec);
  const GangRequest gang_request = {spec, execution, {}, work, bytes, share, id};
  ASSIGN_OR_RETURN(const auto attempt, Attempt::Assemble(cluster, gang_request, cancelled));
  for (int rank = 0; rank < attempt->size(); ++rank) RETURN_IF_ERROR(attempt->Assign(rank, task));
  ASSIGN_OR_RETURN(const auto measured, attempt->Compute([](int, int) { return absl::OkStatus(); }));
  Summarise(measured, result);
  return attempt->Finish();
}

}  // namespace ringattn::coordinator
