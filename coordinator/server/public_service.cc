#include <google/protobuf/util/field_mask_util.h>
#include <grpcpp/security/auth_context.h>

#include <exception>
#include <memory>

#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "coordinator/jobs/jobs.h"
#include "coordinator/jobs/kserve_job.h"
#include "coordinator/server/call.h"
#include "coordinator/server/services.h"
#include "daemon/log.h"
#include "daemon/process.h"

namespace ringattn::coordinator {
namespace {

using Runner = std::function<absl::StatusOr<v1::Report>(const Caller&)>;

// The call's place is free again before its last response, so the client's next call finds it.
absl::StatusOr<v1::Report> RunJob(Cluster& cluster, Call& call, const Runner& run,
                                  std::string owner = "") {
  const absl::Time start = absl::Now();
  const Caller caller = {cluster, cluster.NewId(), [&] { return call.Wanted(); }, std::move(owner)};
  absl::StatusOr<v1::Report> report;
  try {
    report = run(caller);
  } catch (const std::exception& error) {  // No memory, or no thread.
    report = absl::ResourceExhaustedError(absl::StrCat("the coordinator failed: ", error.what()));
  }
  const absl::Duration took = absl::Now() - start;
  if (report.ok()) {
    report->set_job_id(caller.job_id);
    report->mutable_timings()->set_total_ms(absl::ToDoubleMilliseconds(took));
  }
  if (!report.ok()) {
    daemon::Log("job ", caller.job_id, ": ", call.job(), " failed: ", report.status().ToString());
  } else if (cluster.options.log_jobs || took >= cluster.options.slow_job) {
    daemon::Log("job ", caller.job_id, ": ", call.job(), " took ", report->timings().total_ms(),
                " ms at cp_size ", report->cp_size());
  }
  cluster.metrics.CountCall(call.job(), report);
  call.LeaveQueue();
  return report;
}

// Sends `last` with the job's report in it.
template <typename Response>
absl::Status RunAndReport(Cluster& cluster, Call& call, Response& last, const Runner& run,
                          std::string owner = "") {
  ASSIGN_OR_RETURN(*last.mutable_report(), RunJob(cluster, call, run, std::move(owner)));
  return call.WriteLast(last);
}

// Counts a request's memory against the queue's. One alone always has room.
absl::StatusOr<Lease> Hold(Cluster& cluster, const google::protobuf::Message& request,
                           int64_t more_bytes = 0) {
  const int64_t bytes = static_cast<int64_t>(request.SpaceUsedLong()) + more_bytes;
  const int64_t held = cluster.request_bytes.fetch_add(bytes);
  Lease lease(&cluster, [bytes](Cluster* own) { own->request_bytes -= bytes; });
  if (held == 0 || held + bytes <= cluster.options.queue_bytes) return lease;
  return absl::ResourceExhaustedError(
      absl::StrCat("the queue is full: its requests take ", held, " bytes and this one ", bytes,
                   ", but the limit is ", cluster.options.queue_bytes));
}

absl::Status Encode(Cluster& cluster, Call& call) {
  const auto job = [&](const Caller& caller) -> absl::StatusOr<v1::Report> {
    v1::EncodeRequest request;
    RETURN_IF_ERROR(call.ReadOne(request));
    ASSIGN_OR_RETURN(const Lease held, Hold(cluster, request));
    return RunEncode(caller, request, std::bind_front(&Call::Write, &call));
  };
  v1::EncodeResponse last;
  return RunAndReport(cluster, call, last, job);
}

absl::Status Attend(Cluster& cluster, Call& call) {
  v1::AttendResponse last;
  return RunAndReport(cluster, call, last, [&](const Caller& caller) {
    return RunAttend(caller, std::bind_front(&Call::Read, &call),
                     std::bind_front(&Call::Write, &call));
  });
}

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

absl::Status CreateContext(Cluster& cluster, Call& call) {
  v1::Context created;
  const auto job = [&](const Caller& caller) -> absl::StatusOr<v1::Report> {
    v1::CreateContextRequest request;
    RETURN_IF_ERROR(call.ReadOne(request));
    return RunCreateContext(caller, request, created);
  };
  RETURN_IF_ERROR(RunJob(cluster, call, job, Owner(call)).status());
  return call.WriteLast(created);
}

absl::Status AppendContext(Cluster& cluster, Call& call) {
  v1::Context after;
  const auto job = [&](const Caller& caller) {
    return RunAppendContext(caller, std::bind_front(&Call::Read, &call), after);
  };
  RETURN_IF_ERROR(RunJob(cluster, call, job, Owner(call)).status());
  return call.WriteLast(after);
}

absl::Status AttendContext(Cluster& cluster, Call& call) {
  const auto job = [&](const Caller& caller) {
    return RunAttendContext(caller, std::bind_front(&Call::Read, &call),
                            std::bind_front(&Call::Write, &call));
  };
  v1::AttendResponse last;
  return RunAndReport(cluster, call, last, job, Owner(call));
}

// A full queue does not refuse it, since it makes room.
absl::Status DropContext(Cluster& cluster, Call& call) {
  v1::DropContextRequest request;
  RETURN_IF_ERROR(call.ReadOne(request));
  RETURN_IF_ERROR(cluster.contexts.Drop(request.context(), Owner(call)));
  return call.WriteLast(v1::DropContextResponse());
}

absl::Status Bench(Cluster& cluster, Call& call) {
  internal::BenchResult result;
  const auto job = [&](const Caller& caller) -> absl::StatusOr<v1::Report> {
    internal::BenchRequest request;
    RETURN_IF_ERROR(call.ReadOne(request));
    return RunBench(caller, request, result);
  };
  return RunAndReport(cluster, call, result, job);
}

absl::Status Plan(Cluster& cluster, Call& call) {
  internal::PlanRequest request;
  RETURN_IF_ERROR(call.ReadOne(request));
  ASSIGN_OR_RETURN(const internal::PlanResult result, RunPlan(cluster, request));
  return call.WriteLast(result);
}

absl::Status GetModel(Cluster& cluster, Call& call) {
  v1::GetModelRequest request;
  RETURN_IF_ERROR(call.ReadOne(request));
  ASSIGN_OR_RETURN(const auto model, cluster.membership.model());
  if (!request.omit_tokenizer()) return call.WriteLast(model->description());
  // A client may ask before each Encode, so megabytes are not copied only to be dropped.
  using Masks = google::protobuf::util::FieldMaskUtil;
  google::protobuf::FieldMask all = Masks::GetFieldMaskForAllFields<v1::Model>(), large, rest;
  Masks::FromString("tokenizer_json,tokenizer_files", &large);
  Masks::Subtract<v1::Model>(all, large, &rest);
  v1::Model response;
  Masks::MergeMessageTo(model->description(), rest, {}, &response);
  return call.WriteLast(response);
}

absl::Status GetStatus(Cluster& cluster, Call& call) {
  v1::GetStatusRequest request;
  RETURN_IF_ERROR(call.ReadOne(request));
  return call.WriteLast(cluster.Describe());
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

absl::Status ModelReady(Cluster& cluster, Call& call) {
  inference::ModelReadyRequest request;
  RETURN_IF_ERROR(call.ReadOne(request));
  inference::ModelReadyResponse response;
  response.set_ready(cluster.membership.ready() &&
                     DescribeKServeModel(cluster, request.name(), request.version()).ok());
  return call.WriteLast(response);
}

absl::Status ModelMetadata(Cluster& cluster, Call& call) {
  inference::ModelMetadataRequest request;
  RETURN_IF_ERROR(call.ReadOne(request));
  ASSIGN_OR_RETURN(const auto model,
                   DescribeKServeModel(cluster, request.name(), request.version()));
  return call.WriteLast(model);
}

absl::Status ModelInfer(Cluster& cluster, Call& call) {
  Lease held;  // Until the response has gone.
  inference::ModelInferResponse response;
  const auto job = [&](const Caller& caller) -> absl::StatusOr<v1::Report> {
    inference::ModelInferRequest request;
    RETURN_IF_ERROR(call.ReadOne(request));
    const auto hold = [&](int64_t bytes) -> absl::Status {
      ASSIGN_OR_RETURN(held, Hold(cluster, request, bytes));
      return absl::OkStatus();
    };
    return RunInference(caller, request, response, hold);
  };
  RETURN_IF_ERROR(RunJob(cluster, call, job).status());
  return call.WriteLast(response);
}

}  // namespace

Methods PublicMethods() {
  return {
      {"/ringattn.v1.RingAttention/Encode", {Encode, "Encode"}},
      {"/ringattn.v1.RingAttention/Attend", {Attend, "Attend"}},
      {"/ringattn.v1.RingAttention/CreateContext", {CreateContext, "CreateContext"}},
      {"/ringattn.v1.RingAttention/AppendContext", {AppendContext, "AppendContext"}},
      {"/ringattn.v1.RingAttention/AttendContext", {AttendContext, "AttendContext"}},
      {"/ringattn.v1.RingAttention/DropContext", {DropContext}},
      {"/ringattn.v1.RingAttention/GetModel", {GetModel}},
      {"/ringattn.v1.RingAttention/GetStatus", {GetStatus}},
      {"/ringattn.internal.Bench/Run", {Bench, "Bench"}},
      {"/ringattn.internal.Bench/Plan", {Plan}},
      {"/inference.GRPCInferenceService/ServerLive", {ServerLive}},
      {"/inference.GRPCInferenceService/ServerReady", {ServerReady}},
      {"/inference.GRPCInferenceService/ServerMetadata", {ServerMetadata}},
      {"/inference.GRPCInferenceService/ModelReady", {ModelReady}},
      {"/inference.GRPCInferenceService/ModelMetadata", {ModelMetadata}},
      {"/inference.GRPCInferenceService/ModelInfer", {ModelInfer, "ModelInfer"}},
  };
}

}  // namespace ringattn::coordinator
