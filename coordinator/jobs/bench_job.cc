#include <algorithm>

#include "base/status_macros.h"
#include "coordinator/jobs/attempt.h"
#include "coordinator/jobs/jobs.h"
#include "coordinator/requests/bench_request.h"

namespace ringattn::coordinator {
namespace {

void Summarise(std::span<const internal::Computed> ranks, internal::BenchResult& result) {
  double flops = 0;
  for (const internal::Computed& rank : ranks) {
    const internal::Measurement& measured = rank.measurement();
    flops += measured.flops();
    if (!measured.trace().empty()) result.add_traces(measured.trace());
    result.mutable_links()->MergeFrom(measured.links());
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

absl::StatusOr<v1::Report> RunBench(const Caller& caller, const internal::BenchRequest& request,
                                    internal::BenchResult& result) {
  const Membership& membership = caller.cluster.membership;
  std::shared_ptr<const internal::ServedModel> model;
  if (request.has_encode()) {
    ASSIGN_OR_RETURN(model, membership.model());
  }
  ASSIGN_OR_RETURN(const Job job,
                   ParseBench(request, model, membership.expected_ranks(), membership.device()));
  internal::Task task;
  internal::BenchTask& bench = *task.mutable_bench();
  bench.set_encode(request.has_encode());
  bench.set_links(request.has_links());
  bench.set_seconds(request.seconds() > 0 ? request.seconds() : 1);
  bench.set_ring_share(job.ring_share > 0);
  bench.set_ring_rank(job.ring_rank);
  bench.set_trace(request.attend().trace());

  ASSIGN_OR_RETURN(const auto attempt, Attempt::Start(caller, job));
  RETURN_IF_ERROR(attempt->AssignAll(task));
  RETURN_IF_ERROR(attempt->Compute());
  Summarise(attempt->computed(), result);
  return attempt->Finish();
}

}  // namespace ringattn::coordinator
