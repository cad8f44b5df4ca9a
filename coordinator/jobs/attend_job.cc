#include "coordinator/jobs/attend_job.h"

#include <array>
#include <cstring>
#include <limits>
#include <map>
#include <numeric>
#include <string_view>

#include "base/status_macros.h"
#include "coordinator/jobs/attempt.h"
#include "coordinator/jobs/client_transfer.h"
#include "coordinator/jobs/jobs.h"
#include "coordinator/jobs/row_owners.h"
#include "coordinator/requests/attend_request.h"
#include "coordinator/requests/request_limits.h"
#include "daemon/wire.h"

namespace ringattn::coordinator {
namespace {

using daemon::kChunkBytes;
using internal::Input;
using Role = InputTensor::Role;

// Passes a client's chunks on to the ranks that own their rows, and drops padding unread. It holds
// less than a chunk for each rank and tensor.
class Scatter {
 public:
  Scatter(const AttendJob& job, const std::vector<Run>& keys, Attempt& attempt)
      : attempt_(attempt),
        fused_part_bytes_(int64_t{job.spec->heads} * job.spec->head_size * SizeOf(job.spec->dtype)),
        pending_(attempt.size()) {
    const AttentionSpec& spec = *job.spec;
    const int64_t kv_bytes = spec.kv_heads * SizeOf(spec.dtype);
    owners_.emplace_back(RowOwners(spec.lengths, job.padded_queries, attempt.layout()),
                         fused_part_bytes_);
    owners_.emplace_back(keys, kv_bytes * spec.head_size);
    owners_.emplace_back(keys, kv_bytes * spec.v_head_size);
    for (const InputTensor& input : job.inputs) arrivals_[input.name] = {input.role, input.bytes};
  }

  absl::Status Add(const v1::Chunk& chunk) {
    const auto found = arrivals_.find(chunk.tensor());
    if (found == arrivals_.end()) {
      return Invalid("chunk.tensor is ", Quoted(chunk.tensor()), ", which the header lacks");
    }
    Arrival& arrival = found->second;
    std::string_view data = chunk.data();
    RETURN_IF_ERROR(CheckRange("the size of chunk.data", data.size(), 0, kMaxChunkBytes));
    if (std::ssize(data) > arrival.bytes - arrival.received) {
      return Invalid(chunk.tensor(), " has at least ", arrival.received + data.size(),
                     " bytes, but its shape needs ", arrival.bytes);
    }
    while (!data.empty()) {
      auto tensor = static_cast<Input::Tensor>(arrival.role);
      std::string_view piece = data;
      if (arrival.role == Role::kBias) tensor = Input::BIAS;
      if (arrival.role == Role::kQkv) {
        tensor = static_cast<Input::Tensor>(arrival.received / fused_part_bytes_ % 3);
        piece = data.substr(0, fused_part_bytes_ - arrival.received % fused_part_bytes_);
      }
      RETURN_IF_ERROR(Distribute(tensor, piece));
      arrival.received += piece.size();
      data.remove_prefix(piece.size());
    }
    return absl::OkStatus();
  }

  absl::Status Finish() {
    for (const auto& [name, arrival] : arrivals_) {
      if (arrival.received < arrival.bytes) {
        return Invalid(name, " has ", arrival.received, " bytes, but its shape needs ",
                       arrival.bytes);
      }
    }
    for (int rank = 0; rank < attempt_.size(); ++rank) {
      for (const auto tensor : {Input::Q, Input::K, Input::V, Input::BIAS}) {
        RETURN_IF_ERROR(Flush(rank, tensor));
      }
    }
    return absl::OkStatus();
  }

 private:
  static_assert(static_cast<int>(Role::kK) == Input::K && static_cast<int>(Role::kV) == Input::V);

  struct Arrival {
    Role role = Role::kQ;
    int64_t bytes = 0;
    int64_t received = 0;
  };

  absl::Status Distribute(Input::Tensor tensor, std::string_view data) {
    if (tensor == Input::BIAS) {
      for (int rank = 0; rank < attempt_.size(); ++rank)
        RETURN_IF_ERROR(Append(rank, tensor, data));
      return absl::OkStatus();
    }
    while (!data.empty()) {
      const Run run = owners_[tensor].Take(std::ssize(data));
      if (run.rank != kPadding)
        RETURN_IF_ERROR(Append(run.rank, tensor, data.substr(0, run.count)));
      data.remove_prefix(run.count);
    }
    return absl::OkStatus();
  }

  absl::Status Append(int rank, Input::Tensor tensor, std::string_view data) {
    std::string& pending = pending_[rank][tensor];
    pending.append(data);
    return std::ssize(pending) < kChunkBytes ? absl::OkStatus() : Flush(rank, tensor);
  }

  absl::Status Flush(int rank, Input::Tensor tensor) {
    if (pending_[rank][tensor].empty()) return absl::OkStatus();
    internal::TaskCommand command;
    command.mutable_input()->set_tensor(tensor);
    command.mutable_input()->mutable_data()->swap(pending_[rank][tensor]);
    return attempt_.Send(rank, command);
  }

  Attempt& attempt_;
  const int64_t fused_part_bytes_;   // Of a row of Q, and so of a third of a row of qkv.
  std::vector<OwnerCursor> owners_;  // By Input::Tensor.
  std::map<std::string, Arrival> arrivals_;
  std::vector<std::array<std::string, Input::Tensor_ARRAYSIZE>> pending_;
};

const char* NameOf(v1::Route route) {
  if (route == v1::ROUTE_COORDINATOR) return "coordinator";
  return route == v1::ROUTE_DIRECT ? "direct" : "shared-memory";
}

// Sends one result in the order of its rows. Every word of a padding row is `padding`.
absl::Status Gather(const std::string& name, OwnerCursor owners, float padding, Attempt& attempt,
                    const Writer<v1::AttendResponse>& write) {
  v1::AttendResponse response;
  response.mutable_chunk()->set_tensor(name);
  std::string& data = *response.mutable_chunk()->mutable_data();
  while (!owners.done()) {
    const size_t start = data.size();
    const Run run = owners.Take(kChunkBytes - start);
    data.resize(start + run.count);
    if (run.rank != kPadding) {
      RETURN_IF_ERROR(attempt.Read(run.rank, std::span(data).subspan(start)));
    } else {
      for (size_t at = start; padding != 0 && at < data.size(); at += sizeof(padding)) {
        std::memcpy(&data[at], &padding, sizeof(padding));
      }
    }
    if (std::ssize(data) == kChunkBytes || owners.done()) {
      RETURN_IF_ERROR(write(response));
      data.clear();
    }
  }
  return absl::OkStatus();
}

absl::Status ScatterInputs(const AttendJob& job, const std::vector<Run>& keys, Attempt& attempt,
                           const TensorStream& stream) {
  Scatter scatter(job, keys, attempt);
  for (v1::AttendRequest request;;) {
    ASSIGN_OR_RETURN(const bool more, stream.read(request));
    if (!more) return scatter.Finish();
    if (!request.has_chunk()) return Invalid("a message after the header is not a chunk");
    RETURN_IF_ERROR(scatter.Add(request.chunk()));
  }
}

absl::Status GatherResults(const AttendJob& job, Attempt& attempt,
                           const Writer<v1::AttendResponse>& write) {
  v1::AttendResponse response;
  *response.mutable_header() = job.results;
  RETURN_IF_ERROR(write(response));
  const AttentionSpec& spec = *job.spec;
  const std::vector<Run> rows = RowOwners(spec.lengths, job.padded_queries, attempt.layout());
  RETURN_IF_ERROR(
      Gather("out", {rows, SizeOf(spec.dtype) * spec.heads * spec.v_head_size}, 0, attempt, write));
  return Gather("lse", {rows, SizeOf(DType::kF32) * spec.heads},
                -std::numeric_limits<float>::infinity(), attempt, write);
}

}  // namespace

absl::StatusOr<Lease> AcceptAttention(const Caller& caller, const Job& job) {
  return caller.cluster.backlog.Accept(
      caller.requester, {Work::kAttention, AttentionFlops(job.spec), job.execution.priority()});
}

absl::StatusOr<v1::Report> RunWithTensors(
    const Caller& caller, const TensorStream& stream, const AttendJob& job,
    const std::vector<Run>& keys, const internal::Task& task, Attempt& attempt,
    const std::function<void(const absl::Status&)>& computed) {
  attempt.ReleaseSlot();
  v1::Route route = v1::ROUTE_COORDINATOR;
  if (stream.wants_plan) {
    ASSIGN_OR_RETURN(route, AgreeOnRoute(caller.cluster, job, keys, task, attempt, stream));
  } else {
    RETURN_IF_ERROR(attempt.AssignAll(task));
  }
  const bool relayed = route == v1::ROUTE_COORDINATOR;
  RETURN_IF_ERROR(relayed ? ScatterInputs(job, keys, attempt, stream)
                          : MoveTensors(attempt, route, caller));
  const absl::Status status = attempt.Compute();
  if (computed) computed(status);
  RETURN_IF_ERROR(status);
  RETURN_IF_ERROR(relayed ? GatherResults(job, attempt, stream.write)
                          : MoveTensors(attempt, route, caller));
  ASSIGN_OR_RETURN(v1::Report report, attempt.Finish());
  report.set_route(NameOf(route));
  return report;
}

absl::StatusOr<v1::Report> RunAttend(const Caller& caller, const v1::AttendHeader& header,
                                     const TensorStream& stream) {
  Cluster& cluster = caller.cluster;
  ASSIGN_OR_RETURN(const AttendJob job, ParseAttend(header, cluster.membership.expected_ranks()));
  ASSIGN_OR_RETURN(const Lease accepted, AcceptAttention(caller, job));
  ASSIGN_OR_RETURN(const auto attempt, Attempt::Start(caller, job));
  internal::Task task;
  task.mutable_attend();
  const std::vector<Run> keys =
      RowOwners(job.spec->kv_lengths, job.padded_keys, attempt->layout(), internal::Side::kKey);
  ASSIGN_OR_RETURN(v1::Report report, RunWithTensors(caller, stream, job, keys, task, *attempt));
  cluster.metrics.CountTokens("Attend",
                              std::reduce(job.spec->lengths.begin(), job.spec->lengths.end()));
  return report;
}

}  // namespace ringattn::coordinator
