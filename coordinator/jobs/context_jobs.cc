#include "coordinator/jobs/context_jobs.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "base/status_macros.h"
#include "coordinator/jobs/attempt.h"
#include "coordinator/jobs/attend_job.h"
#include "coordinator/requests/context_request.h"
#include "coordinator/requests/request_limits.h"
#include "coordinator/scheduling/demands.h"
#include "daemon/wire.h"
#include "ringattn/plan/context_plan.h"

namespace ringattn::coordinator {
namespace {

using internal::ContextTask;
using internal::Paging;
using internal::ValidSpec;
using Access = Contexts::Access;

// For the alignment of a task's handful of tensors.
constexpr int64_t kSlackBytes = 4096;

Paging PagingOf(const ContextShards& shards) {
  return {shards.shape()->kv_lengths[0], static_cast<int>(shards.ranks().size())};
}

// Of K and V as a store keeps them, which is no less than a client sends.
int64_t KeyBytes(const ValidSpec& spec, DeviceKind device, int64_t rows) {
  const internal::HeadFormat format(spec, device);
  return format.QkBytes(rows, spec->kv_heads) + format.VBytes(rows, spec->kv_heads) + kSlackBytes;
}

absl::Status AssignAll(Attempt& attempt, ContextTask::Kind kind, const std::string& context,
                       const AttentionSpec& spec, DType bias_dtype = DType::kF32,
                       int64_t position = 0) {
  internal::Task task;
  ContextTask& own = *task.mutable_context();
  own.set_kind(kind);
  own.set_context(context);
  *own.mutable_attend()->mutable_attention() = daemon::ToProto(spec);
  own.mutable_attend()->set_bias_dtype(daemon::ToProto(bias_dtype));
  own.set_position(position);
  for (int rank = 0; rank < attempt.size(); ++rank) RETURN_IF_ERROR(attempt.Assign(rank, task));
  return absl::OkStatus();
}

// A job that gets its memory and then never takes a step.
class HeldShards final : public ContextShards {
 public:
  HeldShards(ValidSpec shape, v1::Execution execution)
      : shape_(std::move(shape)), execution_(std::move(execution)) {}

  absl::Status Start(const ContextCall& call, const std::string& context) {
    request_.job = call.job;
    request_.resident = true;
    request_.place = [this](const Epoch& epoch, int ranks) -> absl::StatusOr<Placement> {
      const int64_t tokens = shape_->kv_lengths[0];
      return Placement{internal::QueryLayout(ranks),
                       KeyBytes(shape_, epoch.device, Paging(tokens, ranks).RowsOn(0, tokens))};
    };
    ASSIGN_OR_RETURN(attempt_, Attempt::Assemble(call.cluster, request_, call.cancelled));
    attempt_->ReleaseSlot();
    RETURN_IF_ERROR(AssignAll(*attempt_, ContextTask::HOLD, context, *shape_));
    return attempt_->AwaitReady().status();
  }

  const ValidSpec& shape() const override { return shape_; }
  const std::vector<int>& ranks() const override { return attempt_->ranks(); }
  bool intact() const override { return attempt_->intact(); }

 private:
  const ValidSpec shape_;
  const v1::Execution execution_;
  GangRequest request_ = {shape_, execution_};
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

absl::StatusOr<v1::ContextHeader> ReadHeader(const ContextReader& read) {
  v1::ContextRequest first;
  RETURN_IF_ERROR(read(first).status());
  if (!first.has_header()) return Invalid("header is unset in the first message");
  return std::move(*first.mutable_header());
}

AttendReader ChunksOf(const ContextReader& read) {
  return [&read](v1::AttendRequest& request) {
    v1::ContextRequest next;
    absl::StatusOr<bool> more = read(next);
    request.Clear();
    if (next.has_chunk()) request.mutable_chunk()->Swap(next.mutable_chunk());
    return more;
  };
}

using BytesOnRank = std::function<absl::StatusOr<int64_t>(const Epoch&, int rank)>;

// Runs `body` on the context's ranks. If the context is lost, that is the failure that counts.
absl::StatusOr<v1::Report> OnRanksOf(const ContextCall& call, const ContextUse& use,
                                     const AttendJob& job, const BytesOnRank& bytes,
                                     const std::function<absl::StatusOr<v1::Report>(Attempt&)>& body) {
  v1::Execution execution = job.execution;
  execution.set_cp_size(static_cast<int>(use.shards->ranks().size()));
  GangRequest request = {job.spec, execution, use.shards->ranks(), AttendWork(job.spec)};
  request.job = call.job;
  request.place = [&](const Epoch& epoch, int ranks) -> absl::StatusOr<Placement> {
    Placement placement = {internal::QueryLayout(ranks)};
    for (int rank = 0; rank < ranks; ++rank) {
      ASSIGN_OR_RETURN(const int64_t own, bytes(epoch, rank));
      placement.bytes = std::max(placement.bytes, own);
    }
    return placement;
  };
  const auto run = [&]() -> absl::StatusOr<v1::Report> {
    ASSIGN_OR_RETURN(const auto attempt, Attempt::Assemble(call.cluster, request, [&] {
                       RETURN_IF_ERROR(use.Check());
                       return call.cancelled();
                     }));
    attempt->ReleaseSlot();
    return body(*attempt);
  };
  absl::StatusOr<v1::Report> report = run();
  if (!report.ok()) RETURN_IF_ERROR(use.Check());
  return report;
}

absl::Status NoProgress(int, int) { return absl::OkStatus(); }

// The ranks of the tokens from `begin` up to `end`.
std::vector<Run> PageOwners(const Paging& paging, int64_t begin, int64_t end) {
  std::vector<Run> runs;
  for (int64_t token = begin; token < end; token += runs.back().count) {
    runs.push_back(
        {paging.RankOf(token), std::min(paging.page() - token % paging.page(), end - token)});
  }
  return runs;
}

absl::StatusOr<int64_t> QueryBytes(const ValidSpec& spec, const Paging& paging, const Epoch& epoch,
                                   int rank) {
  const int ranks = paging.ranks();
  const int64_t head_bytes =
      (spec->head_size + spec->v_head_size) * SizeOf(spec->dtype) + SizeOf(DType::kF32);
  int64_t bytes = internal::QueriesOn(spec, ranks, rank).length * spec->heads * head_bytes +
                  internal::ContextExecutorBytes(spec, paging, rank, epoch.device) + kSlackBytes;
  if (const auto& bias = spec->dense_bias) {
    bytes += spec->heads * bias->queries * bias->keys * SizeOf(bias->dtype);
  }
  if (epoch.inbox_bytes == 0 || ranks == 1) return bytes;
  const int64_t inbox = DescribeContextWorkspace(spec, {spec, epoch.device}, ranks, 1).inbox_bytes;
  if (inbox <= epoch.inbox_bytes) return bytes - inbox;
  return absl::ResourceExhaustedError(absl::StrCat(
      "the queries and their results take ", inbox, " bytes on each rank, but the limit of ",
      epoch.transport, " is ", epoch.inbox_bytes, " bytes: send fewer at a time"));
}

}  // namespace

absl::StatusOr<v1::Report> RunCreateContext(const ContextCall& call,
                                            const v1::CreateContextRequest& request,
                                            v1::Context& created) {
  ASSIGN_OR_RETURN(const ValidSpec shape, ParseContextShape(request));
  v1::Execution execution;
  execution.set_cp_size(request.cp_size());
  RETURN_IF_ERROR(CheckExecution(execution, call.cluster.membership.expected_ranks()));
  const double limit = absl::ToDoubleSeconds(call.cluster.options.contexts.idle);
  const double idle = request.idle_seconds() == 0 ? limit : request.idle_seconds();
  if (const bool valid = idle > 0 && idle <= limit; !valid) {
    return Invalid("idle_seconds is ", idle, ", but must be above 0 and at most ", limit,
                   " (--context-timeout)");
  }
  const auto hold = [&](const std::string& id) -> absl::StatusOr<std::shared_ptr<const ContextShards>> {
    auto shards = std::make_shared<HeldShards>(shape, execution);
    RETURN_IF_ERROR(shards->Start(call, id));
    RETURN_IF_ERROR(call.cancelled());  // Nobody could drop it.
    return shards;
  };
  ASSIGN_OR_RETURN(const ContextUse use,
                   call.cluster.contexts.Create(call.owner, absl::Seconds(idle), hold));
  created = Describe(use);
  v1::Report report;
  report.set_cp_size(created.ranks_size());
  return report;
}

// The ranks keep the new rows aside until all have them, and one step then moves them in.
absl::StatusOr<v1::Report> RunAppendContext(const ContextCall& call, const ContextReader& read,
                                            v1::Context& after) {
  Contexts& contexts = call.cluster.contexts;
  ASSIGN_OR_RETURN(const v1::ContextHeader header, ReadHeader(read));
  ASSIGN_OR_RETURN(ContextUse use,
                   contexts.Use(header.context(), call.owner, Access::kWrite, call.cancelled));
  const ValidSpec& shape = use.shards->shape();
  ASSIGN_OR_RETURN(const AttendJob job, ParseContextAppend(header, shape, use.tokens));
  const Paging paging = PagingOf(*use.shards);
  const int64_t begin = header.has_position() ? header.position() : use.tokens;
  const int64_t end = begin + job.spec->kv_lengths[0];
  const auto bytes = [&](const Epoch& epoch, int rank) {
    return KeyBytes(shape, epoch.device, paging.RowsOn(rank, end) - paging.RowsOn(rank, begin));
  };
  return OnRanksOf(call, use, job, bytes, [&](Attempt& attempt) -> absl::StatusOr<v1::Report> {
    RETURN_IF_ERROR(AssignAll(attempt, ContextTask::APPEND, use.id, *job.spec, DType::kF32, begin));
    RETURN_IF_ERROR(ScatterInputs(job, PageOwners(paging, begin, end), attempt, ChunksOf(read)));
    RETURN_IF_ERROR(attempt.Compute(NoProgress).status());
    contexts.SetTokens(use, end);
    after = Describe(use);
    call.cluster.metrics.CountTokens("AppendContext", end - begin);
    return attempt.Finish();
  });
}

absl::StatusOr<v1::Report> RunAttendContext(const ContextCall& call, const ContextReader& read,
                                            const Writer<v1::AttendResponse>& write) {
  ASSIGN_OR_RETURN(const v1::ContextHeader header, ReadHeader(read));
  ASSIGN_OR_RETURN(const ContextUse use, call.cluster.contexts.Use(header.context(), call.owner,
                                                                   Access::kRead, call.cancelled));
  ASSIGN_OR_RETURN(const AttendJob job,
                   ParseContextAttend(header, use.shards->shape(), use.tokens));
  const auto bytes = std::bind_front(QueryBytes, std::cref(job.spec), PagingOf(*use.shards));
  return OnRanksOf(call, use, job, bytes, [&](Attempt& attempt) -> absl::StatusOr<v1::Report> {
    RETURN_IF_ERROR(AssignAll(attempt, ContextTask::ATTEND, use.id, *job.spec, job.bias_dtype));
    RETURN_IF_ERROR(ScatterInputs(job, {}, attempt, ChunksOf(read)));
    ASSIGN_OR_RETURN(const std::vector<internal::Computed> steps, attempt.Compute(NoProgress));
    RETURN_IF_ERROR(GatherResults(job, attempt, write));
    ASSIGN_OR_RETURN(v1::Report report, attempt.Finish());
    report.set_strategy("resident");
    report.set_route("coordinator");
    report.set_exchanged_bytes(internal::ContextExchangedBytes(job.spec, attempt.size()));
    v1::Timings& timings = *report.mutable_timings();
    for (const internal::Computed& step : steps) {
      timings.set_device_ms(std::max(timings.device_ms(), step.measurement().median_ms()));
    }
    call.cluster.metrics.CountTokens("AttendContext", job.spec->lengths[0]);
    return report;
  });
}

}  // namespace ringattn::coordinator
