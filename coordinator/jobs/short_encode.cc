#include "coordinator/jobs/short_encode.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "coordinator/jobs/batch_runner.h"
#include "coordinator/requests/encode_request.h"

namespace ringattn::coordinator {
namespace {

using Model = std::shared_ptr<const internal::ServedModel>;

// Runs calls as one batch, for as long as any of them waits. Their vectors are kept for their own
// threads to send, so that a slow client holds up no other.
void RunTogether(Cluster& cluster, const Model& model, std::span<ShortCall* const> calls) {
  const v1::EncodeRequest& options = calls.front()->request;
  std::vector<const v1::Sequence*> sequences;
  for (const ShortCall* call : calls) {
    for (const v1::Sequence& sequence : call->request.sequences()) sequences.push_back(&sequence);
  }
  const auto cancelled = [&] {
    const auto waits = [](const ShortCall* call) { return call->cancelled().ok(); };
    return std::ranges::any_of(calls, waits) ? absl::OkStatus() : calls.front()->cancelled();
  };
  const auto collect = [&](Attempt& attempt) {
    for (ShortCall* call : calls) {
      call->vectors.clear();
      const auto keep = [&](v1::EncodeResponse vectors) {
        call->vectors.push_back(std::move(vectors));
        return absl::OkStatus();
      };
      RETURN_IF_ERROR(ReadVectors(attempt, 0, CountVectors(call->request),
                                  VectorWidth(options, model->description()), keep));
    }
    return absl::OkStatus();
  };
  const absl::StatusOr<v1::Report> report =
      RunBatch({cluster, calls.front()->job, cancelled},
               {model, options, sequences, /*short_calls=*/true, /*progress=*/nullptr, collect});
  if (report.ok() || absl::IsUnavailable(report.status()) || calls.size() == 1 ||
      !cancelled().ok()) {
    for (ShortCall* call : calls) call->report = report;
    return;
  }
  // One call's input may be at fault, or the batch's size. Halving finds out.
  RunTogether(cluster, model, calls.first(calls.size() / 2));
  RunTogether(cluster, model, calls.subspan(calls.size() / 2));
}

// In a long queue, a call may not yet have noticed that its client is gone.
void RunWanted(Cluster& cluster, const Model& model, std::span<ShortCall* const> calls) {
  std::vector<ShortCall*> wanted;
  for (ShortCall* call : calls) {
    if (const absl::Status status = call->cancelled(); status.ok()) {
      wanted.push_back(call);
    } else {
      call->report = status;
    }
  }
  if (!wanted.empty()) RunTogether(cluster, model, wanted);
}

}  // namespace

absl::StatusOr<v1::Report> RunShortEncode(const Caller& caller, const Model& model,
                                          const v1::EncodeRequest& request, int64_t tokens,
                                          const Writer<v1::EncodeResponse>& write) {
  const absl::Time start = absl::Now();
  Cluster& cluster = caller.cluster;
  ShortCall call = {request,
                    caller.cancelled,
                    absl::StrCat(model->description().fingerprint(), " ", BatchKind(request)),
                    tokens,
                    caller.job_id,
                    caller.requester->client()};
  const BatchLimits limits = {cluster.membership.expected_ranks(),
                              SharedBatchTokens(cluster.membership.device())};
  RETURN_IF_ERROR(
      cluster.batcher.Join(call, limits, [&](auto calls) { RunWanted(cluster, model, calls); }));
  ASSIGN_OR_RETURN(v1::Report report, std::move(call.report));
  v1::Timings& timings = *report.mutable_timings();
  timings.set_queue_ms(absl::ToDoubleMilliseconds(absl::Now() - start) - timings.upload_ms() -
                       timings.compute_ms() - timings.download_ms());
  for (const v1::EncodeResponse& vectors : call.vectors) RETURN_IF_ERROR(write(vectors));
  return report;
}

}  // namespace ringattn::coordinator
