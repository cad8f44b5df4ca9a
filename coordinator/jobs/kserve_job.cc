#include "coordinator/jobs/kserve_job.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "coordinator/jobs/jobs.h"
#include "coordinator/requests/attend_request.h"
#include "coordinator/requests/encode_request.h"
#include "coordinator/requests/kserve_request.h"
#include "coordinator/requests/request_limits.h"
#include "daemon/wire.h"

namespace ringattn::coordinator {
namespace {

using inference::ModelInferRequest;
using inference::ModelInferResponse;
using Tensors = google::protobuf::RepeatedPtrField<inference::Tensor>;

constexpr const char* kModelVersion = "1";
constexpr int64_t kAnySize = -1;

void AddTensor(Tensors& tensors, const std::string& name, const char* datatype,
               const std::vector<int64_t>& shape) {
  inference::Tensor& tensor = *tensors.Add();
  tensor.set_name(name);
  tensor.set_datatype(datatype);
  tensor.mutable_shape()->Add(shape.begin(), shape.end());
}

// The outputs that a request wants, which are zeros until they are written.
class Outputs {
 public:
  Outputs(const ModelInferRequest& request, ModelInferResponse& response, const HoldBytes& hold)
      : request_(request), response_(response), hold_(hold) {}

  void Offer(const std::string& name, v1::DType dtype, const std::vector<int64_t>& shape) {
    int64_t bytes = SizeOf(daemon::FromProto(dtype));
    for (const int64_t size : shape) bytes *= size;
    offered_.push_back(name);
    const auto& asked = request_.outputs();
    if (!asked.empty() && std::ranges::count(asked, name, &ModelInferRequest::Output::name) == 0) {
      return;
    }
    AddTensor(*response_.mutable_outputs(), name, KServeName(dtype), shape);
    sizes_.push_back(bytes);
  }

  // After the offers. The job itself holds `more` bytes.
  absl::Status Allocate(int64_t more) {
    for (const ModelInferRequest::Output& output : request_.outputs()) {
      if (std::ranges::count(offered_, output.name()) == 0) {
        return Invalid("outputs has ", Quoted(output.name()), ", but this call gives ",
                       absl::StrJoin(offered_, " and "));
      }
      if (!output.parameters().empty()) {
        return Invalid("the output ", output.name(), " has parameters, but none is supported");
      }
    }
    const int64_t total = std::reduce(sizes_.begin(), sizes_.end());
    if (total > daemon::kMaxMessageBytes) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the outputs take ", total, " bytes, but ModelInfer's limit is ",
                       daemon::kMaxMessageBytes, ". The calls of ringattn.v1 stream any size"));
    }
    RETURN_IF_ERROR(hold_(total + more));
    for (const int64_t size : sizes_) response_.add_raw_output_contents()->resize(size);
    return absl::OkStatus();
  }

  absl::Status Write(const std::string& name, int64_t offset, const void* data, int64_t bytes) {
    for (int index = 0; index < response_.outputs_size(); ++index) {
      if (response_.outputs(index).name() != name) continue;
      if (offset + bytes > sizes_[index]) return absl::InternalError(name + " has overflowed");
      std::memcpy(response_.mutable_raw_output_contents(index)->data() + offset, data, bytes);
    }
    return absl::OkStatus();
  }

 private:
  const ModelInferRequest& request_;
  ModelInferResponse& response_;
  const HoldBytes& hold_;
  std::vector<std::string> offered_;
  std::vector<int64_t> sizes_;
};

absl::StatusOr<v1::Report> RunAttention(const Caller& caller, const ModelInferRequest& request,
                                        Outputs& outputs) {
  ASSIGN_OR_RETURN(AttentionInference unread, ParseAttentionInference(request));
  ASSIGN_OR_RETURN(const AttendJob job,
                   ParseAttend(unread.header, caller.cluster.membership.expected_ranks()));
  for (const v1::TensorInfo& result : job.results.tensors()) {
    outputs.Offer(result.name(), result.dtype(), {result.shape().begin(), result.shape().end()});
  }
  RETURN_IF_ERROR(outputs.Allocate(0));

  const auto read = [&](v1::AttendRequest& next) {
    if (unread.bytes.empty()) return false;
    auto& [name, bytes] = *unread.bytes.begin();
    next.mutable_chunk()->set_tensor(name);
    next.mutable_chunk()->mutable_data()->assign(bytes.substr(0, daemon::kChunkBytes));
    bytes.remove_prefix(next.chunk().data().size());
    if (bytes.empty()) unread.bytes.erase(unread.bytes.begin());
    return true;
  };
  std::map<std::string, int64_t> written;
  const auto write = [&](const v1::AttendResponse& reply) {
    if (!reply.has_chunk()) return absl::OkStatus();
    const std::string& data = reply.chunk().data();
    const int64_t end = written[reply.chunk().tensor()] += std::ssize(data);
    return outputs.Write(reply.chunk().tensor(), end - std::ssize(data), data.data(),
                         std::ssize(data));
  };
  return RunAttend(caller, unread.header, {read, write});
}

// Puts packed rows where their tokens were in input_ids. `ends` adds up the sequences' lengths.
absl::Status WriteHidden(const v1::HiddenRows& rows, const std::vector<int64_t>& ends,
                         const std::vector<int64_t>& first_rows, Outputs& outputs) {
  const int64_t row_bytes = rows.width() * SizeOf(DType::kF32);
  int64_t token = rows.first_token();
  for (int64_t at = 0; at < std::ssize(rows.data()); at += row_bytes, ++token) {
    const int64_t sequence = std::ranges::upper_bound(ends, token) - ends.begin();
    const int64_t row = first_rows[sequence] + token - (sequence > 0 ? ends[sequence - 1] : 0);
    RETURN_IF_ERROR(outputs.Write("hidden", row * row_bytes, &rows.data()[at], row_bytes));
  }
  return absl::OkStatus();
}

const char* PooledName(v1::Pooling pooling) {
  if (pooling == v1::POOLING_LOGITS) return "logits";
  return pooling == v1::POOLING_SCORES ? "scores" : "embeddings";
}

absl::StatusOr<v1::Report> RunEncoder(const Caller& caller, const ModelInferRequest& request,
                                      Outputs& outputs) {
  ASSIGN_OR_RETURN(const EncoderInference inference, ParseEncoderInference(request));
  const v1::EncodeRequest& encode = inference.request;
  ASSIGN_OR_RETURN(const auto model, caller.cluster.membership.model());
  ASSIGN_OR_RETURN(
      std::vector<int64_t> ends,
      ParseEncode(encode, model->description(), caller.cluster.membership.expected_ranks()));
  std::inclusive_scan(ends.begin(), ends.end(), ends.begin());
  const int64_t width = VectorWidth(encode, model->description());
  const char* name = PooledName(encode.pooling());
  if (encode.pooling() == v1::POOLING_NONE) {
    outputs.Offer("hidden", v1::DTYPE_F32, {encode.sequences_size(), inference.length, width});
  } else {
    outputs.Offer(name, v1::DTYPE_F32, {encode.sequences_size(), width});
  }
  RETURN_IF_ERROR(outputs.Allocate(static_cast<int64_t>(encode.SpaceUsedLong())));

  const auto write = [&](const v1::EncodeResponse& reply) {
    if (reply.has_hidden()) return WriteHidden(reply.hidden(), ends, inference.first_rows, outputs);
    if (!reply.has_embeddings()) return absl::OkStatus();
    const v1::Embeddings& vectors = reply.embeddings();
    return outputs.Write(name, vectors.first_vector() * width * SizeOf(DType::kF32),
                         vectors.values().data(), vectors.values_size() * SizeOf(DType::kF32));
  };
  return RunEncode(caller, encode, write);
}

}  // namespace

absl::StatusOr<inference::ModelMetadataResponse> DescribeKServeModel(const Cluster& cluster,
                                                                     const std::string& name,
                                                                     const std::string& version) {
  if ((name != "attention" && name != "encoder") ||
      (!version.empty() && version != kModelVersion)) {
    return absl::NotFoundError(
        absl::StrCat("there is no model ", Quoted(name), " of version ", Quoted(version),
                     ": the models are attention and encoder, of version ", kModelVersion));
  }
  inference::ModelMetadataResponse model;
  model.set_name(name);
  model.add_versions(kModelVersion);
  model.set_platform("ringattn");
  Tensors& inputs = *model.mutable_inputs();
  Tensors& outputs = *model.mutable_outputs();
  const auto any = [](int dimensions) { return std::vector(dimensions, kAnySize); };
  if (name == "attention") {
    for (const char* tensor : {"q", "k", "v"}) AddTensor(inputs, tensor, "FP32", any(3));
    AddTensor(outputs, "out", "FP32", any(3));
    AddTensor(outputs, "lse", "FP32", any(2));
    return model;
  }
  const auto served = cluster.membership.model();
  if (absl::IsFailedPrecondition(served.status())) {
    return absl::NotFoundError(served.status().message());
  }
  RETURN_IF_ERROR(served.status());
  for (const char* tensor : {"input_ids", "attention_mask"}) {
    AddTensor(inputs, tensor, "INT64", any(2));
  }
  // A call gives one output, so the one that the checkpoint was made for is listed.
  const v1::Model& described = (*served)->description();
  if (!described.classifier()) {
    AddTensor(outputs, "embeddings", "FP32", {kAnySize, described.embedding_width()});
    return model;
  }
  if (described.token_types() > 1) AddTensor(inputs, "token_type_ids", "INT64", any(2));
  AddTensor(outputs, "logits", "FP32", {kAnySize, described.labels_size()});
  return model;
}

absl::StatusOr<v1::Report> RunInference(const Caller& caller, const ModelInferRequest& request,
                                        ModelInferResponse& response, const HoldBytes& hold) {
  const std::string& name = request.model_name();
  RETURN_IF_ERROR(DescribeKServeModel(caller.cluster, name, request.model_version()).status());
  Outputs outputs(request, response, hold);
  const auto run = name == "attention" ? RunAttention : RunEncoder;
  ASSIGN_OR_RETURN(v1::Report report, run(caller, request, outputs));
  response.set_model_name(name);
  response.set_model_version(kModelVersion);
  response.set_id(request.id());
  auto& parameters = *response.mutable_parameters();
  parameters["job_id"].set_string_param(caller.job_id);
  parameters["cp_size"].set_int64_param(report.cp_size());
  parameters["strategy"].set_string_param(report.strategy());
  parameters["kernel"].set_string_param(report.kernel());
  parameters["precision"].set_string_param(report.precision());
  parameters["notes"].set_string_param(absl::StrJoin(report.notes(), "\n"));
  return report;
}

}  // namespace ringattn::coordinator
