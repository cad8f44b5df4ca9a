#include "coordinator/requests/context_request.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "coordinator/requests/request_limits.h"
#include "daemon/wire.h"

namespace ringattn::coordinator {
namespace {

using internal::ValidSpec;

v1::TensorInfo Describe(const std::string& name, const ValidSpec& shape, int64_t rows) {
  v1::TensorInfo tensor;
  tensor.set_name(name);
  tensor.set_dtype(daemon::ToProto(shape->dtype));
  tensor.add_shape(rows);
  tensor.add_shape(shape->kv_heads);
  tensor.add_shape(name == "v" ? shape->v_head_size : shape->head_size);
  return tensor;
}

absl::Status CheckNames(const v1::ContextHeader& header, const std::vector<std::string>& needed,
                        const std::vector<std::string>& optional, const char* rule) {
  for (const v1::TensorInfo& tensor : header.tensors()) {
    if (std::ranges::count(needed, tensor.name()) + std::ranges::count(optional, tensor.name()) ==
        0) {
      return Invalid("tensors has ", Quoted(tensor.name()), ", but ", rule);
    }
  }
  for (const std::string& name : needed) {
    if (std::ranges::count(header.tensors(), name, &v1::TensorInfo::name) == 0) {
      return Invalid("tensors has no '", name, "', but ", rule);
    }
  }
  return absl::OkStatus();
}

// Q may have several heads for each of the context's.
absl::Status CheckFit(const v1::TensorInfo& tensor, const ValidSpec& shape) {
  const v1::TensorInfo own = Describe(tensor.name(), shape, 0);
  if (tensor.dtype() != own.dtype()) {
    return Invalid(tensor.name(), " has dtype ", v1::DType_Name(tensor.dtype()),
                   ", but the context has ", v1::DType_Name(own.dtype()));
  }
  const bool grouped = tensor.name() == "q";
  if (tensor.shape_size() == 3 && tensor.shape(2) == own.shape(2) &&
      (grouped ? tensor.shape(1) % own.shape(1) == 0 : tensor.shape(1) == own.shape(1))) {
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(CheckRange(tensor.name() + "'s number of dimensions", tensor.shape_size(), 1, 4));
  return Invalid(tensor.name(), " has shape [", absl::StrJoin(tensor.shape(), ", "),
                 "], but the context needs [tokens, ", grouped ? "a multiple of " : "",
                 own.shape(1), ", ", own.shape(2), "]");
}

// An Attend of the header's tensors, and of `implied` ones with `rows` that the client leaves out.
absl::StatusOr<AttendJob> Complete(Job::Kind kind, const v1::ContextHeader& header,
                                   const ValidSpec& shape, const std::vector<std::string>& implied,
                                   int64_t rows) {
  v1::AttendHeader whole;
  for (const v1::TensorInfo& tensor : header.tensors()) {
    if (tensor.name() == "q" || tensor.name() == "k" || tensor.name() == "v") {
      RETURN_IF_ERROR(CheckFit(tensor, shape));
    }
    *whole.add_tensors() = tensor;
  }
  for (const std::string& name : implied) *whole.add_tensors() = Describe(name, shape, rows);
  *whole.mutable_options() = header.options();
  whole.mutable_execution()->set_kernel(header.kernel());
  whole.mutable_execution()->set_priority(header.priority());
  ASSIGN_OR_RETURN(AttendJob job, ParseAttend(whole, /*ranks=*/1));
  job.inputs.resize(header.tensors_size());
  job.kind = kind;
  job.context_tokens = shape->kv_lengths[0];
  return job;
}

}  // namespace

absl::StatusOr<ValidSpec> ParseContextShape(const v1::CreateContextRequest& request) {
  RETURN_IF_ERROR(CheckRange("dtype", request.dtype(), v1::DTYPE_F32, v1::DType_MAX));
  RETURN_IF_ERROR(CheckRange("kv_heads", request.kv_heads(), 1, kMaxHeads));
  RETURN_IF_ERROR(CheckRange("max_tokens", request.max_tokens(), 1, kMaxLength));
  return ValidSpec::From({.dtype = daemon::FromProto(request.dtype()),
                          .heads = request.kv_heads(),
                          .head_size = request.head_size(),
                          .v_head_size = request.v_head_size(),
                          .lengths = {0},
                          .kv_lengths = {request.max_tokens()}});
}

absl::StatusOr<AttendJob> ParseContextAppend(const v1::ContextHeader& header,
                                             const ValidSpec& shape, int64_t tokens) {
  RETURN_IF_ERROR(CheckNames(header, {"k", "v"}, {}, "an append takes k and v"));
  if (header.options().ByteSizeLong() > 0 || header.kernel() != v1::KERNEL_AUTO) {
    return Invalid("options or kernel is set, but an append takes neither");
  }
  ASSIGN_OR_RETURN(AttendJob job, Complete(Job::Kind::kAppendContext, header, shape, {"q"}, 0));
  const int64_t position = header.has_position() ? header.position() : tokens;
  RETURN_IF_ERROR(CheckRange("position", position, 0, tokens));
  if (const int64_t added = job.spec->kv_lengths[0]; position + added > shape->kv_lengths[0]) {
    return Invalid("k has ", added, " tokens to follow the context's first ", position,
                   ", but its max_tokens is ", shape->kv_lengths[0]);
  }
  job.position = position;
  return job;
}

absl::StatusOr<AttendJob> ParseContextAttend(const v1::ContextHeader& header,
                                             const ValidSpec& shape, int64_t tokens) {
  RETURN_IF_ERROR(CheckNames(header, {"q"}, {"relative_attention_bias", "alibi_slopes"},
                             "a call against a context takes q, and perhaps "
                             "relative_attention_bias or alibi_slopes"));
  if (header.has_position()) {
    return Invalid("position is ", header.position(), ", but only an append takes one");
  }
  return Complete(Job::Kind::kAttendContext, header, shape, {"k", "v"}, tokens);
}

}  // namespace ringattn::coordinator
