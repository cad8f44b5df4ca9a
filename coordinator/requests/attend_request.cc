#include "coordinator/requests/attend_request.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "coordinator/requests/block_mask_request.h"
#include "coordinator/requests/plugin_config.h"
#include "coordinator/requests/request_limits.h"
#include "daemon/wire.h"
#include "kernels/capabilities.h"

namespace ringattn::coordinator {
namespace {

using Role = InputTensor::Role;
using Tensor = v1::TensorInfo;

struct Tensors {
  const Tensor* q = nullptr;
  const Tensor* k = nullptr;
  const Tensor* v = nullptr;
  const Tensor* qkv = nullptr;
  const Tensor* relative = nullptr;
  const Tensor* slopes = nullptr;
  std::vector<InputTensor> inputs;

  const Tensor& queries() const { return qkv != nullptr ? *qkv : *q; }
  const Tensor& keys() const { return qkv != nullptr ? *qkv : *k; }
  int leading_dimensions() const { return queries().shape_size() - (qkv != nullptr ? 1 : 2); }
  bool padded() const { return leading_dimensions() == 2; }
};

struct KnownTensor {
  const char* name;
  Role role;
  const Tensor* Tensors::*member;
};

constexpr std::array<KnownTensor, 6> kKnownTensors = {{
    {"q", Role::kQ, &Tensors::q},
    {"k", Role::kK, &Tensors::k},
    {"v", Role::kV, &Tensors::v},
    {"qkv", Role::kQkv, &Tensors::qkv},
    {"relative_attention_bias", Role::kBias, &Tensors::relative},
    {"alibi_slopes", Role::kBias, &Tensors::slopes},
}};

std::string HasShape(const Tensor& tensor) {
  return absl::StrCat(tensor.name(), " has shape [", absl::StrJoin(tensor.shape(), ", "), "]");
}

std::string HasType(const Tensor& tensor) {
  return absl::StrCat(tensor.name(), " has dtype ",
                      std::string(Name(daemon::FromProto(tensor.dtype()))));
}

// Dimension `index`, counted from the end.
int64_t FromEnd(const Tensor& tensor, int index) {
  return tensor.shape(tensor.shape_size() - index);
}

absl::StatusOr<int64_t> BytesOf(const Tensor& tensor) {
  if (tensor.dtype() < v1::DTYPE_F32 || tensor.dtype() > v1::DType_MAX) {
    return Invalid(tensor.name(), " has dtype ", static_cast<int>(tensor.dtype()),
                   ", but must be F32, F16 or BF16");
  }
  RETURN_IF_ERROR(CheckRange(tensor.name() + "'s number of dimensions", tensor.shape_size(), 1, 4));
  int64_t bytes = SizeOf(daemon::FromProto(tensor.dtype()));
  for (const int64_t size : tensor.shape()) {
    if (size < 0) return Invalid(HasShape(tensor), ", but no dimension may be negative");
    if (size > kMaxTensorBytes / bytes) {
      return Invalid(HasShape(tensor), ", but a tensor holds at most ", kMaxTensorBytes, " bytes");
    }
    bytes *= std::max<int64_t>(size, 1);
  }
  return std::ranges::count(tensor.shape(), 0) > 0 ? 0 : bytes;
}

absl::StatusOr<Tensors> FindTensors(const v1::AttendHeader& header) {
  Tensors tensors;
  for (const Tensor& tensor : header.tensors()) {
    if (tensor.name() == "block_mask") {
      return Invalid("tensors has 'block_mask', but that goes in the header's field of the name");
    }
    const auto* known = std::ranges::find_if(
        kKnownTensors, [&](const KnownTensor& entry) { return tensor.name() == entry.name; });
    if (known == kKnownTensors.end()) {
      return Invalid("tensors has ", Quoted(tensor.name()), ", but the names are q, k, v, qkv, ",
                     "relative_attention_bias and alibi_slopes");
    }
    if (std::exchange(tensors.*known->member, &tensor) != nullptr) {
      return Invalid("tensors has ", Quoted(tensor.name()), " twice");
    }
    ASSIGN_OR_RETURN(const int64_t bytes, BytesOf(tensor));
    tensors.inputs.push_back({tensor.name(), known->role, bytes});
  }
  for (const auto& [name, tensor] :
       {std::pair("q", tensors.q), std::pair("k", tensors.k), std::pair("v", tensors.v)}) {
    if (tensor != nullptr && tensors.qkv != nullptr) {
      return Invalid("tensors has both 'qkv' and '", name, "', but qkv replaces q, k and v");
    }
    if (tensor == nullptr && tensors.qkv == nullptr) {
      return Invalid("tensors has no '", name, "', but a job needs q, k and v, or qkv");
    }
  }
  return tensors;
}

absl::Status ReadFusedHeads(const Tensor& qkv, const v1::AttentionOptions& options,
                            AttentionSpec& spec) {
  if (qkv.shape_size() != 2 && qkv.shape_size() != 3) {
    return Invalid(HasShape(qkv), ", but must be [tokens, 3*heads*size] or ",
                   "[batch, length, 3*heads*size]");
  }
  if (!options.has_num_heads()) return Invalid("num_heads is unset, but qkv needs it");
  RETURN_IF_ERROR(CheckRange("num_heads", options.num_heads(), 1, kMaxHeads));
  spec.heads = options.num_heads();
  if (FromEnd(qkv, 1) % (3 * spec.heads) != 0) {
    return Invalid(HasShape(qkv), ", but num_heads is ", spec.heads,
                   ", so a row must be a multiple of ", 3 * spec.heads);
  }
  const int64_t size = FromEnd(qkv, 1) / (3 * spec.heads);
  RETURN_IF_ERROR(CheckRange("qkv's head size", size, 1, kernels::kMaxHeadSize));
  spec.head_size = static_cast<int>(size);
  return absl::OkStatus();
}

absl::Status ReadHeads(const Tensors& tensors, const v1::AttentionOptions& options,
                       AttentionSpec& spec) {
  const Tensor &q = *tensors.q, &k = *tensors.k, &v = *tensors.v;
  for (const Tensor* tensor : {&q, &k, &v}) {
    if (tensor->shape_size() < 3) {
      return Invalid(HasShape(*tensor), ", but must be [tokens, heads, size] or ",
                     "[batch, length, heads, size]");
    }
    if (tensor->dtype() != q.dtype()) return Invalid(HasType(*tensor), ", but ", HasType(q));
    if (tensor->shape_size() != q.shape_size()) {
      return Invalid(HasShape(*tensor), " and ", HasShape(q),
                     ", but both must be packed or padded");
    }
    const std::string& name = tensor->name();
    RETURN_IF_ERROR(CheckRange(name + "'s number of heads", FromEnd(*tensor, 2), 1, kMaxHeads));
    RETURN_IF_ERROR(
        CheckRange(name + "'s head size", FromEnd(*tensor, 1), 1, kernels::kMaxHeadSize));
  }
  const auto mismatch = [](const Tensor& a, const Tensor& b, const char* rule) {
    return Invalid(HasShape(a), " and ", HasShape(b), ", but ", rule);
  };
  if (FromEnd(k, 1) != FromEnd(q, 1)) return mismatch(k, q, "their head sizes must be equal");
  if (FromEnd(q, 2) % FromEnd(k, 2) != 0) return mismatch(k, q, "k's heads must divide q's");
  if (tensors.padded() && k.shape(0) != q.shape(0)) {
    return mismatch(k, q, "their batch sizes must be equal");
  }
  if (!std::equal(k.shape().begin(), k.shape().end() - 1, v.shape().begin())) {
    return mismatch(v, k, "only their head sizes may differ");
  }
  if (options.has_num_heads() && options.num_heads() != FromEnd(q, 2)) {
    return Invalid("num_heads is ", options.num_heads(), ", but ", HasShape(q));
  }
  spec.heads = static_cast<int>(FromEnd(q, 2));
  spec.kv_heads = static_cast<int>(FromEnd(k, 2));
  spec.head_size = static_cast<int>(FromEnd(q, 1));
  spec.v_head_size = static_cast<int>(FromEnd(v, 1));
  return absl::OkStatus();
}

// The lengths of `tensor`'s sequences: `given`, or else all of its rows.
absl::StatusOr<std::vector<int64_t>> LengthsOf(const Tensor& tensor, bool padded,
                                               const std::string& field, const v1::Lengths* given) {
  if (padded) {
    RETURN_IF_ERROR(CheckRange(tensor.name() + "'s batch size", tensor.shape(0), 1, kMaxSequences));
  }
  const int64_t rows = tensor.shape(padded ? 1 : 0);
  if (given == nullptr) return std::vector<int64_t>(padded ? tensor.shape(0) : 1, rows);

  RETURN_IF_ERROR(CheckRange("the size of " + field, given->values_size(), 1, kMaxSequences));
  if (padded && given->values_size() != tensor.shape(0)) {
    return Invalid(field, " has ", given->values_size(), " entries, but ", HasShape(tensor));
  }
  int64_t total = 0;
  for (int index = 0; index < given->values_size(); ++index) {
    const int64_t length = given->values(index);
    if (length < 0) return Invalid(field, "[", index, "] is ", length, ", which is negative");
    if (length > rows) {
      return Invalid(field, "[", index, "] is ", length, ", but ", HasShape(tensor));
    }
    total += length;
  }
  if (!padded && total != rows) {
    return Invalid(field, " adds up to ", total, ", but ", HasShape(tensor));
  }
  return std::vector<int64_t>(given->values().begin(), given->values().end());
}

absl::Status ReadLengths(const v1::AttendHeader& header, const Tensors& tensors,
                         AttentionSpec& spec) {
  const v1::Lengths* queries = header.has_input_lengths() ? &header.input_lengths() : nullptr;
  const bool own_keys = header.has_kv_lengths();
  ASSIGN_OR_RETURN(spec.lengths,
                   LengthsOf(tensors.queries(), tensors.padded(), "input_lengths", queries));
  ASSIGN_OR_RETURN(spec.kv_lengths,
                   LengthsOf(tensors.keys(), tensors.padded(),
                             own_keys ? "kv_lengths" : "without kv_lengths, input_lengths",
                             own_keys ? &header.kv_lengths() : queries));
  if (spec.kv_lengths.size() != spec.lengths.size()) {
    return Invalid("kv_lengths has ", spec.kv_lengths.size(), " entries, but there are ",
                   spec.lengths.size(), " sequences of queries (input_lengths)");
  }
  return absl::OkStatus();
}

absl::Status ReadRelativeBias(const Tensor& bias, int max_distance, AttentionSpec& spec) {
  if (max_distance > 0) {
    if (bias.shape_size() != 2 || bias.shape(0) != spec.heads) {
      return Invalid(HasShape(bias), ", but max_distance is ", max_distance, ", so it must be [",
                     spec.heads, ", buckets]");
    }
    RETURN_IF_ERROR(CheckRange("relative_attention_bias's number of buckets", bias.shape(1),
                               spec.causal ? 2 : 4, kMaxBucketValues / spec.heads));
    spec.bucketed_bias = {static_cast<int>(bias.shape(1)), max_distance,
                          std::vector<float>(spec.heads * bias.shape(1))};
    return absl::OkStatus();
  }
  const int64_t queries = std::ranges::max(spec.lengths);
  const int64_t keys = std::ranges::max(spec.kv_lengths);
  if (bias.shape_size() != 3 || bias.shape(0) != spec.heads || bias.shape(1) < queries ||
      bias.shape(2) < keys) {
    return Invalid(HasShape(bias), ", but without max_distance it must be [", spec.heads,
                   ", at least ", queries, ", at least ", keys, "]");
  }
  spec.dense_bias = {daemon::FromProto(bias.dtype()), bias.shape(1), bias.shape(2)};
  return absl::OkStatus();
}

absl::Status ReadBias(const Tensors& tensors, int max_distance, AttentionSpec& spec) {
  if (max_distance < 0) return Invalid("max_distance is ", max_distance, ", which is negative");
  if (tensors.relative != nullptr && tensors.slopes != nullptr) {
    return Invalid("tensors has both 'relative_attention_bias' and 'alibi_slopes', ",
                   "but a job takes one bias");
  }
  if (tensors.relative != nullptr) return ReadRelativeBias(*tensors.relative, max_distance, spec);
  if (max_distance > 0) {
    return Invalid("max_distance is ", max_distance, ", but relative_attention_bias is missing");
  }
  if (tensors.slopes == nullptr) return absl::OkStatus();
  const Tensor& slopes = *tensors.slopes;
  if (slopes.dtype() != v1::DTYPE_F32) return Invalid(HasType(slopes), ", but must be f32");
  if (slopes.shape_size() != 1 || slopes.shape(0) != spec.heads) {
    return Invalid(HasShape(slopes), ", but must be [", spec.heads, "]");
  }
  spec.alibi_slopes.resize(spec.heads);
  return absl::OkStatus();
}

v1::ResultHeader DescribeResults(const Tensors& tensors, const AttentionSpec& spec) {
  v1::ResultHeader results;
  const auto add = [&](const char* name, v1::DType dtype, const std::vector<int64_t>& tail) {
    Tensor& tensor = *results.add_tensors();
    tensor.set_name(name);
    tensor.set_dtype(dtype);
    const auto leading = tensors.queries().shape().begin();
    tensor.mutable_shape()->Add(leading, leading + tensors.leading_dimensions());
    tensor.mutable_shape()->Add(tail.begin(), tail.end());
  };
  add("out", tensors.queries().dtype(),
      tensors.qkv != nullptr ? std::vector<int64_t>{int64_t{spec.heads} * spec.v_head_size}
                             : std::vector<int64_t>{spec.heads, spec.v_head_size});
  add("lse", v1::DTYPE_F32, {spec.heads});
  return results;
}

}  // namespace

absl::StatusOr<AttendJob> ParseAttend(const v1::AttendHeader& header, int ranks) {
  RETURN_IF_ERROR(CheckExecution(header.execution(), ranks));
  v1::AttentionOptions options = header.options();
  RETURN_IF_ERROR(MergePluginOptions(header.plugin_config(), options));
  ASSIGN_OR_RETURN(const Tensors tensors, FindTensors(header));

  AttentionSpec spec = {.dtype = daemon::FromProto(tensors.queries().dtype()),
                        .q_scaling = options.has_q_scaling() ? options.q_scaling() : 1,
                        .softcap = options.softcap(),
                        .causal = options.causal()};
  if (options.has_window()) spec.window = {options.window().left(), options.window().right()};
  RETURN_IF_ERROR(tensors.qkv != nullptr ? ReadFusedHeads(*tensors.qkv, options, spec)
                                         : ReadHeads(tensors, options, spec));
  RETURN_IF_ERROR(ReadLengths(header, tensors, spec));
  RETURN_IF_ERROR(ReadBias(tensors, options.max_distance(), spec));
  ASSIGN_OR_RETURN(internal::ValidSpec valid, internal::ValidSpec::From(std::move(spec)));
  if (header.has_block_mask()) {
    ASSIGN_OR_RETURN(valid, WithBlockMask(valid, header.block_mask()));
  }

  AttendJob job = {{std::move(valid), header.execution()}, tensors.inputs};
  job.results = DescribeResults(tensors, *job.spec);
  if (tensors.relative != nullptr) job.bias_dtype = daemon::FromProto(tensors.relative->dtype());
  if (tensors.padded()) {
    job.padded_queries = tensors.queries().shape(1);
    job.padded_keys = tensors.keys().shape(1);
  }
  RETURN_IF_ERROR(ApplyPluginConfig(header.plugin_config(), tensors.padded(), ranks, job));
  return job;
}

}  // namespace ringattn::coordinator
