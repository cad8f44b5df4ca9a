// The calls about resident contexts.
#include <algorithm>
#include <memory>
#include <utility>

#include "base/status_macros.h"
#include "coordinator/jobs/attend_job.h"
#include "coordinator/jobs/jobs.h"
#include "coordinator/requests/context_request.h"
#include "coordinator/requests/request_limits.h"
#include "ringattn/plan/context_plan.h"

namespace ringattn::coordinator {
namespace {

using internal::ContextTask;
using internal::Paging;
using internal::ValidSpec;
using Access = Contexts::Access;

internal::Task TaskOf(ContextTask::Kind kind, const std::string& context, const Job& job) {
  internal::Task task;
  task.mutable_context()->set_kind(kind);
  task.mutable_context()->set_context(context);
  task.mutable_context()->set_position(job.position);
  return task;
}

// A job that gets its memory and then never computes.
class HeldShards final : public ContextShards {
 public:
  explicit HeldShards(Job job) : job_(std::move(job)) {}

  absl::Status Hold(const Caller& caller, const std::string& context) {
    ASSIGN_OR_RETURN(attempt_, Attempt::Start(caller, job_));
    attempt_->ReleaseSlot();
    RETURN_IF_ERROR(attempt_->AssignAll(TaskOf(ContextTask::HOLD, context, job_)));
    return attempt_->AwaitReady().status();
  }

  const ValidSpec& shape() const override { return job_.spec; }
  const std::vector<int>& ranks() const override { return attempt_->reservation().ranks; }
  bool intact() const override { return attempt_->intact(); }
  Lease memory() const override { return attempt_->reservation().memory; }

 private:
  const Job job_;
  std::unique_ptr<Attempt> attempt_;
};

v1::Context Describe(const ContextUse& use) {
  v1::Context context;
  context.set_id(use.id);
  context.set_tokens(use.tokens);
  context.set_max_tokens(use.shards->shape()->kv_lengths[0]);
  context.set_idle_seconds(absl::ToDoubleSeconds(use.idle));
  context.mutable_ranks()->Add(use.shards->ranks().begin(), use.shards->ranks().end());
  return context;
}

// Runs `body` on the context's ranks. If the context is lost, that is the failure that counts.
absl::StatusOr<v1::Report> OnRanksOf(
    const ContextUse& use, const Caller& caller, Job& job,
    const std::function<absl::StatusOr<v1::Report>(Attempt&)>& body) {
  job.cp_group = use.shards->ranks();
  job.execution.set_cp_size(static_cast<int>(job.cp_group.size()));
  const auto cancelled = [&] {
    RETURN_IF_ERROR(use.Check());
    return caller.cancelled();
  };
  const auto attempt = Attempt::Start(caller.Until(cancelled), job, use.shards->memory());
  absl::StatusOr<v1::Report> report = attempt.ok() ? body(**attempt) : attempt.status();
  if (!report.ok()) RETURN_IF_ERROR(use.Check());
  return report;
}

// The ranks of the tokens from `begin` up to `end`.
std::vector<Run> PageOwners(const Paging& paging, int64_t begin, int64_t end) {
  std::vector<Run> runs;
  for (int64_t token = begin; token < end; token += runs.back().count) {
    runs.push_back(
        {paging.RankOf(token), std::min(paging.page() - token % paging.page(), end - token)});
  }
  return runs;
}

}  // namespace

absl::StatusOr<v1::Report> RunCreateContext(const Caller& caller,
                                            const v1::CreateContextRequest& request,
                                            v1::Context& created) {
  ASSIGN_OR_RETURN(const ValidSpec shape, ParseContextShape(request));
  v1::Execution execution;
  execution.set_cp_size(request.cp_size());
  RETURN_IF_ERROR(CheckExecution(execution, caller.cluster.membership.expected_ranks()));
  const double limit = absl::ToDoubleSeconds(caller.cluster.options.contexts.idle);
  const double idle = request.idle_seconds() == 0 ? limit : request.idle_seconds();
  if (const bool valid = idle > 0 && idle <= limit; !valid) {
    return Invalid("idle_seconds is ", idle, ", but must be above 0 and at most ", limit,
                   " (--context-timeout)");
  }
  const auto hold =
      [&](const std::string& id) -> absl::StatusOr<std::shared_ptr<const ContextShards>> {
    auto shards = std::make_shared<HeldShards>(Job{.spec = shape,
                                                   .execution = execution,
                                                   .kind = Job::Kind::kHoldContext,
                                                   .context_tokens = request.max_tokens()});
    RETURN_IF_ERROR(shards->Hold(caller, id));
    RETURN_IF_ERROR(caller.cancelled());  // Nobody could drop it.
    return shards;
  };
  ASSIGN_OR_RETURN(const ContextUse use,
                   caller.cluster.contexts.Create(caller.owner, absl::Seconds(idle), hold,
                                                  caller.requester->client()));
  created = Describe(use);
  v1::Report report;
  report.set_cp_size(created.ranks_size());
  return report;
}

// The ranks keep the new rows aside until all have them, and one turn then moves them in.
absl::StatusOr<v1::Report> RunAppendContext(const Caller& caller, const v1::ContextHeader& header,
                                            const TensorStream& stream) {
  Contexts& contexts = caller.cluster.contexts;
  ASSIGN_OR_RETURN(ContextUse use,
                   contexts.Use(header.context(), caller.owner, Access::kWrite, caller.cancelled));
  ASSIGN_OR_RETURN(AttendJob job, ParseContextAppend(header, use.shards->shape(), use.tokens));
  const int64_t begin = job.position;
  const int64_t end = begin + job.spec->kv_lengths[0];
  return OnRanksOf(use, caller, job, [&](Attempt& attempt) -> absl::StatusOr<v1::Report> {
    const auto computed = [&](const absl::Status& status) {
      if (status.ok()) {
        contexts.SetTokens(use, end);
        caller.cluster.metrics.CountTokens("AppendContext", end - begin);
      } else if (!attempt.intact() && begin < use.tokens) {
        contexts.Spoil(use);
      }
    };
    const std::vector<Run> keys = PageOwners({job.context_tokens, attempt.size()}, begin, end);
    const internal::Task task = TaskOf(ContextTask::APPEND, use.id, job);
    ASSIGN_OR_RETURN(v1::Report report,
                     RunWithTensors(caller, stream, job, keys, task, attempt, computed));
    v1::AttendResponse after;
    *after.mutable_context() = Describe(use);
    RETURN_IF_ERROR(stream.write(after));
    return report;
  });
}

absl::StatusOr<v1::Report> RunAttendContext(const Caller& caller, const v1::ContextHeader& header,
                                            const TensorStream& stream) {
  ASSIGN_OR_RETURN(
      const ContextUse use,
      caller.cluster.contexts.Use(header.context(), caller.owner, Access::kRead, caller.cancelled));
  ASSIGN_OR_RETURN(AttendJob job, ParseContextAttend(header, use.shards->shape(), use.tokens));
  ASSIGN_OR_RETURN(const Lease accepted, AcceptAttention(caller, job));
  return OnRanksOf(use, caller, job, [&](Attempt& attempt) -> absl::StatusOr<v1::Report> {
    const internal::Task task = TaskOf(ContextTask::ATTEND, use.id, job);
    ASSIGN_OR_RETURN(v1::Report report, RunWithTensors(caller, stream, job, {}, task, attempt));
    v1::Timings& timings = *report.mutable_timings();
    for (const internal::Computed& rank : attempt.computed()) {
      timings.set_device_ms(std::max(timings.device_ms(), rank.measurement().median_ms()));
    }
    caller.cluster.metrics.CountTokens("AttendContext", job.spec->lengths[0]);
    return report;
  });
}

}  // namespace ringattn::coordinator
