#include <google/protobuf/util/field_mask_util.h>
#include <grpcpp/security/auth_context.h>

#include <memory>

#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "coordinator/jobs/jobs.h"
#include "coordinator/jobs/kserve_job.h"
#include "coordinator/scheduling/retry_delay.h"
#include "coordinator/server/call.h"
#include "coordinator/server/services.h"
#include "daemon/log.h"
#include "daemon/process.h"

namespace ringattn::coordinator {
namespace {

using Outcome = absl::StatusOr<v1::Report>;

// The names in the caller's certificate. A service has one token, so that tells no callers apart.
std::string Owner(const Call& call) {
  std::string owner;
  const std::shared_ptr<const grpc::AuthContext> peer = call.context().auth_context();
  if (peer == nullptr) return owner;
  for (const char* property : {"x509_subject", "x509_subject_alternative_name"}) {
    for (const grpc::string_ref& name : peer->FindPropertyValues(property)) {
      absl::StrAppend(&owner, name.size(), ":", std::string(name.data(), name.size()));
    }
  }
  return owner;
}

// Counts a request's memory against the queue's. One alone always has room.
absl::StatusOr<Lease> Hold(const Caller& caller, const google::protobuf::Message& request,
                           int64_t more_bytes = 0) {
  const int64_t bytes = static_cast<int64_t>(request.SpaceUsedLong()) + more_bytes;
  Quota& quota = caller.cluster.request_bytes;
  if (Lease lease = quota.Take(caller.requester, bytes, absl::Now())) return lease;
  return TryAgainLater(absl::StrCat("the queue is full: its requests take ", quota.used(),
                                    " bytes and this one ", bytes, ", but the limit is ",
                                    caller.cluster.options.queue_bytes));
}

// The call's place is free again before its last response, so the client's next call finds it.
Outcome RunJob(Cluster& cluster, Call& call, const std::function<Outcome(const Caller&)>& run) {
  const absl::Time start = absl::Now();
  const Caller caller = {cluster, cluster.NewId(), [&] { return call.Wanted(); }, Owner(call),
                         call.requester()};
  Outcome report = Guarded([&] { return run(caller); });
  const absl::Duration took = absl::Now() - start;
  if (report.ok()) {
    report->set_job_id(caller.job_id);
    report->mutable_timings()->set_total_ms(absl::ToDoubleMilliseconds(took));
  }
  if (!report.ok()) {
    daemon::Log("job ", caller.job_id, ": ", call.job(),
                " failed: ", report.status().ToString(absl::StatusToStringMode::kWithNoExtraData));
  } else if (cluster.options.log_jobs || took >= cluster.options.slow_job) {
    daemon::Log("job ", caller.job_id, ": ", call.job(), " took ", report->timings().total_ms(),
                " ms at cp_size ", report->cp_size());
  }
  cluster.metrics.CountCall(call.job(), report);
  call.LeaveQueue();
  return report;
}

// A method that takes a place in the queue. `run` fills in the last response, less any report.
template <typename Response>
Method JobMethod(const char* name, Outcome (*run)(const Caller&, Call&, Response&)) {
  const auto serve = [run](Cluster& cluster, Call& call) -> absl::Status {
    Response last;
    ASSIGN_OR_RETURN(v1::Report report, RunJob(cluster, call, [&](const Caller& caller) {
                       return run(caller, call, last);
                     }));
    if constexpr (requires { last.report(); }) *last.mutable_report() = std::move(report);
    return call.WriteLast(last);
  };
  return {serve, name};
}

// A method that answers one request at once, however full the queue is.
template <typename Request, typename Response>
Method Query(absl::StatusOr<Response> (*answer)(const Cluster&, const Request&)) {
  return {[answer](Cluster& cluster, Call& call) -> absl::Status {
    Request request;
    RETURN_IF_ERROR(call.ReadOne(request));
    ASSIGN_OR_RETURN(const Response response, answer(cluster, request));
    return call.WriteLast(response);
  }};
}

Outcome Encode(const Caller& caller, Call& call, v1::EncodeResponse&) {
  v1::EncodeRequest request;
  RETURN_IF_ERROR(call.ReadOne(request));
  ASSIGN_OR_RETURN(const Lease held, Hold(caller, request));
  return RunEncode(caller, request, std::bind_front(&Call::Write, &call));
}

template <typename Request>
absl::StatusOr<Request> ReadHeader(Call& call) {
  Request first;
  RETURN_IF_ERROR(call.Read(first).status());
  if (first.has_header()) return first;
  return absl::InvalidArgumentError("header is unset in the first message");
}

Outcome Attend(const Caller& caller, Call& call, v1::AttendResponse&) {
  ASSIGN_OR_RETURN(const auto first, ReadHeader<v1::AttendRequest>(call));
  Lease held;
  if (const int64_t mask_bytes = std::ssize(first.header().block_mask().bits()); mask_bytes > 0) {
    // The job keeps a copy of the mask, and at most as much again for its counts over the heads.
    ASSIGN_OR_RETURN(held, Hold(caller, first, 2 * mask_bytes));
  }
  return RunAttend(caller, first.header(),
                   {std::bind_front(&Call::Read, &call), std::bind_front(&Call::Write, &call),
                    first.header().want_plan()});
}

// What follows a context's header, as the message of an Attend.
absl::StatusOr<bool> ReadRest(Call* call, v1::AttendRequest& request) {
  v1::ContextRequest next;
  absl::StatusOr<bool> more = call->Read(next);
  request.Clear();
  if (next.has_chunk()) request.mutable_chunk()->Swap(next.mutable_chunk());
  if (next.has_route()) request.set_route(next.route());
  return more;
}

Outcome CreateContext(const Caller& caller, Call& call, v1::Context& created) {
  v1::CreateContextRequest request;
  RETURN_IF_ERROR(call.ReadOne(request));
  return RunCreateContext(caller, request, created);
}

Outcome AppendContext(const Caller& caller, Call& call, v1::Context& after) {
  const auto keep = [&](const v1::AttendResponse& response) {
    after = response.context();  // The last one has it.
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const auto first, ReadHeader<v1::ContextRequest>(call));
  return RunAppendContext(caller, first.header(), {std::bind_front(ReadRest, &call), keep});
}

template <auto kRun, bool kWantsPlan>
Outcome OnContext(const Caller& caller, Call& call, v1::AttendResponse&) {
  ASSIGN_OR_RETURN(const auto first, ReadHeader<v1::ContextRequest>(call));
  return kRun(caller, first.header(),
              {std::bind_front(ReadRest, &call), std::bind_front(&Call::Write, &call), kWantsPlan});
}

Outcome Bench(const Caller& caller, Call& call, internal::BenchResult& result) {
  internal::BenchRequest request;
  RETURN_IF_ERROR(call.ReadOne(request));
  return RunBench(caller, request, result);
}

Outcome ModelInfer(const Caller& caller, Call& call, inference::ModelInferResponse& response) {
  inference::ModelInferRequest request;
  RETURN_IF_ERROR(call.ReadOne(request));
  return RunInference(caller, request, response, [&](int64_t bytes) -> absl::Status {
    ASSIGN_OR_RETURN(call.response_memory, Hold(caller, request, bytes));
    return absl::OkStatus();
  });
}

// A full queue does not refuse it, since it makes room.
absl::Status DropContext(Cluster& cluster, Call& call) {
  v1::DropContextRequest request;
  RETURN_IF_ERROR(call.ReadOne(request));
  RETURN_IF_ERROR(cluster.contexts.Drop(request.context(), Owner(call)));
  return call.WriteLast(v1::DropContextResponse());
}

absl::StatusOr<v1::Model> GetModel(const Cluster& cluster, const v1::GetModelRequest& request) {
  ASSIGN_OR_RETURN(const auto model, cluster.membership.model());
  if (!request.omit_tokenizer()) return model->description();
  // A client may ask before each Encode, so megabytes are not copied only to be dropped.
  using Masks = google::protobuf::util::FieldMaskUtil;
  google::protobuf::FieldMask all = Masks::GetFieldMaskForAllFields<v1::Model>(), large, rest;
  Masks::FromString("tokenizer_json,tokenizer_files", &large);
  Masks::Subtract<v1::Model>(all, large, &rest);
  v1::Model response;
  Masks::MergeMessageTo(model->description(), rest, {}, &response);
  return response;
}

absl::StatusOr<v1::ServiceStatus> GetStatus(const Cluster& cluster, const v1::GetStatusRequest&) {
  return cluster.Describe();
}

// KServe's first three methods have empty requests, which need not be read.
absl::Status ServerLive(Cluster&, Call& call) {
  inference::ServerLiveResponse response;
  response.set_live(true);
  return call.WriteLast(response);
}

absl::Status ServerReady(Cluster& cluster, Call& call) {
  inference::ServerReadyResponse response;
  response.set_ready(cluster.membership.ready());
  return call.WriteLast(response);
}

absl::Status ServerMetadata(Cluster&, Call& call) {
  inference::ServerMetadataResponse response;
  response.set_name("ringattn");
  response.set_version(daemon::kVersion);
  return call.WriteLast(response);
}

absl::StatusOr<inference::ModelReadyResponse> ModelReady(
    const Cluster& cluster, const inference::ModelReadyRequest& request) {
  inference::ModelReadyResponse response;
  response.set_ready(cluster.membership.ready() &&
                     DescribeKServeModel(cluster, request.name(), request.version()).ok());
  return response;
}

absl::StatusOr<inference::ModelMetadataResponse> ModelMetadata(
    const Cluster& cluster, const inference::ModelMetadataRequest& request) {
  return DescribeKServeModel(cluster, request.name(), request.version());
}

}  // namespace

Methods PublicMethods() {
  return {
      {"/ringattn.v1.RingAttention/Encode", JobMethod("Encode", Encode)},
      {"/ringattn.v1.RingAttention/Attend", JobMethod("Attend", Attend)},
      {"/ringattn.v1.RingAttention/CreateContext", JobMethod("CreateContext", CreateContext)},
      {"/ringattn.v1.RingAttention/AppendContext", JobMethod("AppendContext", AppendContext)},
      {"/ringattn.v1.RingAttention/AttendContext",
       JobMethod("AttendContext", OnContext<RunAttendContext, false>)},
      {"/ringattn.v1.RingAttention/AppendContextDirect",
       JobMethod("AppendContext", OnContext<RunAppendContext, true>)},
      {"/ringattn.v1.RingAttention/AttendContextDirect",
       JobMethod("AttendContext", OnContext<RunAttendContext, true>)},
      {"/ringattn.v1.RingAttention/DropContext", {DropContext}},
      {"/ringattn.v1.RingAttention/GetModel", Query(GetModel)},
      {"/ringattn.v1.RingAttention/GetStatus", Query(GetStatus)},
      {"/ringattn.internal.Bench/Run", JobMethod("Bench", Bench)},
      {"/ringattn.internal.Bench/Plan", Query(RunPlan)},
      {"/inference.GRPCInferenceService/ServerLive", {ServerLive}},
      {"/inference.GRPCInferenceService/ServerReady", {ServerReady}},
      {"/inference.GRPCInferenceService/ServerMetadata", {ServerMetadata}},
      {"/inference.GRPCInferenceService/ModelReady", Query(ModelReady)},
      {"/inference.GRPCInferenceService/ModelMetadata", Query(ModelMetadata)},
      {"/inference.GRPCInferenceService/ModelInfer", JobMethod("ModelInfer", ModelInfer)},
  };
}

}  // namespace ringattn::coordinator
