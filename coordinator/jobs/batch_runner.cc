#include "coordinator/jobs/batch_runner.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "coordinator/scheduling/demands.h"
#include "daemon/log.h"

namespace ringattn::coordinator {
namespace {

// What is the same on every rank.
internal::EncodeTask Describe(const BatchWork& work) {
  internal::EncodeTask task;
  task.set_pooling(work.options.pooling());
  task.set_dimensions(work.options.dimensions());
  const bool spans = std::ranges::any_of(work.sequences, &v1::Sequence::spans_size);
  for (const v1::Sequence* sequence : work.sequences) {
    const auto add_span = [&](int64_t begin, int64_t end) {
      internal::PooledSpan& span = *task.add_spans();
      span.set_sequence(task.lengths_size());
      span.set_begin(begin);
      span.set_end(end);
    };
    for (const v1::Span& span : sequence->spans()) add_span(span.begin(), span.end());
    if (spans && sequence->spans().empty()) add_span(0, sequence->ids_size());
    task.add_lengths(sequence->ids_size());
  }
  return task;
}

absl::StatusOr<v1::Report> Attempt(const BatchWork& work, const internal::EncodeTask& encode,
                                   Attempt& attempt) {
  const std::span<const int64_t> lengths(encode.lengths().data(), encode.lengths().size());
  for (int rank = 0; rank < attempt.size(); ++rank) {
    internal::Task task;
    *task.mutable_encode() = encode;
    for (const TokenRange& range : internal::ShardOf(lengths, attempt.layout(), rank)) {
      const auto ids = work.sequences[range.sequence]->ids().begin() + range.position;
      task.mutable_encode()->mutable_ids()->Add(ids, ids + range.length);
    }
    RETURN_IF_ERROR(attempt.Assign(rank, std::move(task)));
  }
  RETURN_IF_ERROR(attempt.Compute(work.progress).status());
  RETURN_IF_ERROR(work.collect(attempt));
  return attempt.Finish();
}

}  // namespace

absl::StatusOr<v1::Report> RunBatch(Cluster& cluster, const BatchWork& work) {
  const internal::EncodeTask encode = Describe(work);
  ASSIGN_OR_RETURN(const internal::ValidSpec spec,
                   EncodeSpec(work.model, {encode.lengths().begin(), encode.lengths().end()}));
  GangRequest request = {spec,
                         work.options.execution(),
                         {},
                         EncodeWork(work.model, spec),
                         std::bind_front(EncodeBytes, std::cref(work.model))};
  request.work.brief = work.brief;
  request.job = work.job;
  for (int attempt = 1;; ++attempt) {
    ASSIGN_OR_RETURN(const auto attempt, Attempt::Assemble(cluster, request, work.cancelled));
    absl::StatusOr<v1::Report> report = Attempt(work, encode, *attempt);
    if (!absl::IsUnavailable(report.status()) || attempt == cluster.options.max_attempts) {
      return report;
    }
    daemon::Log("job ", work.job, ": running a batch again");
  }
}

}  // namespace ringattn::coordinator
