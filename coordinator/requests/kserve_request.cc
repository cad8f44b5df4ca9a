#include "coordinator/requests/kserve_request.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"
#include "coordinator/requests/attend_request.h"
#include "coordinator/requests/block_mask_request.h"
#include "coordinator/requests/request_limits.h"
#include "ringattn/plan/kept_blocks.h"

namespace ringattn::coordinator {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using inference::InferParameter;
using inference::ModelInferRequest;

struct Input {
  const inference::Tensor* tensor = nullptr;
  std::string_view bytes;

  bool integral() const { return tensor->datatype().starts_with("INT"); }
  bool one_byte() const { return tensor->datatype() == "BOOL" || tensor->datatype() == "UINT8"; }
  std::string HasShape() const {
    return absl::StrCat(tensor->name(), " has shape [", absl::StrJoin(tensor->shape(), ", "), "]");
  }
};

template <typename Values>
std::string_view BytesOf(const Values& values) {
  if (values.empty()) return {};
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(values[0])};
}

std::string_view ContentsOf(const inference::Tensor& tensor) {
  if (tensor.datatype() == "INT32") return BytesOf(tensor.contents().int_contents());
  if (tensor.datatype() == "INT64") return BytesOf(tensor.contents().int64_contents());
  if (tensor.datatype() == "FP32") return BytesOf(tensor.contents().fp32_contents());
  return {};
}

absl::Status CheckInput(const Input& input) {
  const inference::Tensor& tensor = *input.tensor;
  if (tensor.parameters().contains("shared_memory_region")) {
    return Invalid(tensor.name(), " is in a shared_memory_region, but must be in the request");
  }
  const std::map<std::string, double> sizes = {{"FP32", 4},  {"FP16", 2}, {"BF16", 2}, {"INT32", 4},
                                               {"INT64", 8}, {"BOOL", 1}, {"UINT8", 1}};
  if (!sizes.contains(tensor.datatype())) {
    return Invalid(tensor.name(), " has datatype ", Quoted(tensor.datatype()),
                   ", but the types are FP32, FP16, BF16, INT32, INT64, BOOL and UINT8");
  }
  RETURN_IF_ERROR(CheckRange(tensor.name() + "'s number of dimensions", tensor.shape_size(), 1, 4));
  double bytes = sizes.at(tensor.datatype());  // Exact wherever it could match.
  for (const int64_t size : tensor.shape()) {
    if (size < 0) return Invalid(input.HasShape(), ", but no dimension may be negative");
    bytes *= static_cast<double>(size);
  }
  if (bytes == static_cast<double>(input.bytes.size())) return absl::OkStatus();
  if (input.one_byte() && input.bytes.empty()) {
    return Invalid(tensor.name(), " is ", tensor.datatype(),
                   ", so it must come in raw_input_contents");
  }
  return Invalid(input.HasShape(), " of ", tensor.datatype(), ", but ", input.bytes.size(),
                 " bytes");
}

absl::StatusOr<std::map<std::string, Input>> FindInputs(const ModelInferRequest& request,
                                                        const std::vector<std::string>& names) {
  const int raw = request.raw_input_contents_size();
  if (raw != 0 && raw != request.inputs_size()) {
    return Invalid("raw_input_contents has ", raw, " entries, but inputs has ",
                   request.inputs_size());
  }
  std::map<std::string, Input> inputs;
  for (int index = 0; index < request.inputs_size(); ++index) {
    const inference::Tensor& tensor = request.inputs(index);
    if (std::ranges::count(names, tensor.name()) == 0) {
      return Invalid("inputs has ", Quoted(tensor.name()), ", but the names are ",
                     absl::StrJoin(names, ", "));
    }
    const Input input = {&tensor, raw > 0 ? request.raw_input_contents(index) : ContentsOf(tensor)};
    // A mask of another type is refused later, with the shape that it should have.
    if (tensor.name() != "block_mask" || input.one_byte()) RETURN_IF_ERROR(CheckInput(input));
    if (!inputs.emplace(tensor.name(), input).second) {
      return Invalid("inputs has '", tensor.name(), "' twice");
    }
  }
  return inputs;
}

absl::Status CheckIntegers(const Input& input, int dimensions, const char* shape) {
  if (input.integral() && input.tensor->shape_size() == dimensions) return absl::OkStatus();
  return Invalid(input.HasShape(), " of ", input.tensor->datatype(), ", but must be ", shape,
                 " of INT32 or INT64");
}

int64_t IntegerAt(const Input& input, int64_t index) {
  const auto read = [&](auto value) -> int64_t {
    std::memcpy(&value, &input.bytes[index * sizeof(value)], sizeof(value));
    return value;
  };
  return input.tensor->datatype() == "INT32" ? read(int32_t{}) : read(int64_t{});
}

// Some clients can send a number, or a truth value, only as a string.
std::string TextOf(const InferParameter& value) {
  if (value.has_bool_param()) return value.bool_param() ? "true" : "false";
  if (value.has_int64_param()) return absl::StrCat(value.int64_param());
  if (value.has_uint64_param()) return absl::StrCat(value.uint64_param());
  if (value.has_double_param()) return absl::StrFormat("%.17g", value.double_param());
  return value.string_param();
}

absl::Status SetField(const FieldDescriptor& field, const std::string& text, Message& message) {
  const google::protobuf::Reflection& fields = *message.GetReflection();
  const auto needs = [&](const std::string& what) {
    return Invalid(field.name(), " is ", Quoted(text), ", but must be ", what);
  };
  if (field.cpp_type() == FieldDescriptor::CPPTYPE_BOOL) {
    bool value = false;
    if (!absl::SimpleAtob(text, &value)) return needs("true or false");
    fields.SetBool(&message, &field, value);
  } else if (field.cpp_type() == FieldDescriptor::CPPTYPE_INT32) {
    int32_t value = 0;
    if (!absl::SimpleAtoi(text, &value)) return needs("a 32-bit integer");
    fields.SetInt32(&message, &field, value);
  } else if (field.cpp_type() == FieldDescriptor::CPPTYPE_INT64) {
    int64_t value = 0;
    if (!absl::SimpleAtoi(text, &value)) return needs("an integer");
    fields.SetInt64(&message, &field, value);
  } else if (field.cpp_type() == FieldDescriptor::CPPTYPE_FLOAT) {
    float value = 0;
    if (!absl::SimpleAtof(text, &value)) return needs("a number");
    fields.SetFloat(&message, &field, value);
  } else if (const auto* type = field.enum_type()) {
    std::vector<std::string> names(type->value_count());
    for (int index = 0; index < type->value_count(); ++index) {
      names[index] =
          absl::AsciiStrToLower(type->value(index)->name().substr(type->name().size() + 1));
    }
    const auto found = std::ranges::find(names, text);
    if (found == names.end()) return needs("one of " + absl::StrJoin(names, ", "));
    fields.SetEnum(&message, &field, type->value(static_cast<int>(found - names.begin())));
  } else {  // A Sage or a Window, with commas between its fields.
    Message& nested = *fields.MutableMessage(&message, &field);
    const bool sage = field.message_type() == v1::Sage::descriptor();
    if (sage && text == "auto") return absl::OkStatus();
    const int count = field.message_type()->field_count();
    const std::vector<std::string> parts = absl::StrSplit(text, absl::MaxSplits(',', count));
    bool valid = std::ssize(parts) == count;
    for (int index = 0; valid && index < count; ++index) {
      valid = SetField(*field.message_type()->field(index), parts[index], nested).ok();
    }
    if (!valid) return needs(sage ? "auto or Q,K,V" : "LEFT,RIGHT");
  }
  return absl::OkStatus();
}

bool IsParameter(const FieldDescriptor& field) {
  const FieldDescriptor::CppType type = field.cpp_type();
  return !field.is_repeated() &&
         (type == FieldDescriptor::CPPTYPE_BOOL || type == FieldDescriptor::CPPTYPE_INT32 ||
          type == FieldDescriptor::CPPTYPE_FLOAT || type == FieldDescriptor::CPPTYPE_ENUM ||
          field.message_type() == v1::Window::descriptor() ||
          field.message_type() == v1::Sage::descriptor());
}

// Each parameter sets the field of its name, so the two protocols always have the same options.
absl::Status SetParameters(const ModelInferRequest& request,
                           std::initializer_list<Message*> messages) {
  std::map<std::string, std::pair<const FieldDescriptor*, Message*>> known;
  for (Message* message : messages) {
    for (int index = 0; index < message->GetDescriptor()->field_count(); ++index) {
      const FieldDescriptor* field = message->GetDescriptor()->field(index);
      if (IsParameter(*field)) known[field->name()] = {field, message};
    }
  }
  for (const auto& [name, value] : request.parameters()) {
    if (const auto found = known.find(name); found != known.end()) {
      RETURN_IF_ERROR(SetField(*found->second.first, TextOf(value), *found->second.second));
    } else if (name != "priority" && name != "timeout") {  // Hints to Triton's scheduler.
      const auto key = [](std::string* out, const auto& entry) { out->append(entry.first); };
      return Invalid("parameters has ", Quoted(name), ", but the names are ",
                     absl::StrJoin(known, ", ", key));
    }
  }
  return absl::OkStatus();
}

absl::Status AddBlockMask(const Input& input, int32_t block_size, v1::AttendHeader& header) {
  ASSIGN_OR_RETURN(const int size, BlockSizeOf(block_size));
  ASSIGN_OR_RETURN(const AttendJob unmasked, ParseAttend(header, kMaxRanks));
  if (!input.one_byte()) {
    return Invalid("block_mask has datatype ", Quoted(input.tensor->datatype()),
                   ", but must be BOOL or UINT8 ", internal::WantedMaskShape(*unmasked.spec, size));
  }
  RETURN_IF_ERROR(internal::CheckMaskShape(*unmasked.spec, size, input.tensor->shape()));
  v1::BlockMask& mask = *header.mutable_block_mask();
  mask.set_block_size(size);
  *mask.mutable_shape() = input.tensor->shape();
  mask.set_bits(internal::KeptBlocks::Pack(
      {reinterpret_cast<const uint8_t*>(input.bytes.data()), input.bytes.size()}, mask.shape(2)));
  return absl::OkStatus();
}

// Adds the tokens of one row, and gives the column of its first.
absl::StatusOr<int64_t> ReadRow(const Input& ids, const Input* mask, const Input* types,
                                int64_t row, v1::Sequence& sequence) {
  const int64_t length = ids.tensor->shape(1);
  int64_t first = 0;
  for (int64_t column = 0; column < length; ++column) {
    const auto at = [&] { return absl::StrCat("[", row, ", ", column, "] is "); };
    const int64_t kept = mask != nullptr ? IntegerAt(*mask, row * length + column) : 1;
    if (kept == 0) continue;
    if (kept != 1) return Invalid("attention_mask", at(), kept, ", but must be 0 or 1");
    if (sequence.ids().empty()) first = column;
    if (first + sequence.ids_size() != column) {
      return Invalid("attention_mask", at(), "1 after a gap, but only a row's ends may be padding");
    }
    const int64_t id = IntegerAt(ids, row * length + column);
    if (id < 0 || id > std::numeric_limits<int32_t>::max()) {
      return Invalid("input_ids", at(), id, ", which is no token id");
    }
    sequence.add_ids(static_cast<int32_t>(id));
    if (types == nullptr) continue;
    const int64_t type = IntegerAt(*types, row * length + column);
    if (type < 0 || type > std::numeric_limits<int32_t>::max()) {
      return Invalid("token_type_ids", at(), type, ", which is no token type");
    }
    sequence.add_token_types(static_cast<int32_t>(type));
  }
  return first;
}

}  // namespace

const char* KServeName(v1::DType dtype) {
  if (dtype == v1::DTYPE_BF16) return "BF16";
  return dtype == v1::DTYPE_F16 ? "FP16" : "FP32";
}

absl::StatusOr<AttentionInference> ParseAttentionInference(const ModelInferRequest& request) {
  ASSIGN_OR_RETURN(const auto inputs,
                   FindInputs(request, {"q", "k", "v", "qkv", "input_lengths", "kv_lengths",
                                        "relative_attention_bias", "alibi_slopes", "block_mask"}));
  AttentionInference inference;
  v1::AttendHeader& header = inference.header;
  v1::BlockMask mask;
  RETURN_IF_ERROR(
      SetParameters(request, {header.mutable_options(), header.mutable_execution(), &mask}));
  for (const auto& [name, input] : inputs) {
    if (name == "block_mask") continue;
    if (name.ends_with("_lengths")) {
      RETURN_IF_ERROR(CheckIntegers(input, 1, "[batch]"));
      RETURN_IF_ERROR(CheckRange("the size of " + name, input.tensor->shape(0), 1, kMaxSequences));
      v1::Lengths& lengths =
          name == "kv_lengths" ? *header.mutable_kv_lengths() : *header.mutable_input_lengths();
      for (int64_t index = 0; index < input.tensor->shape(0); ++index) {
        lengths.add_values(IntegerAt(input, index));
      }
      continue;
    }
    if (input.integral() || input.one_byte()) {
      return Invalid(name, " is ", input.tensor->datatype(), ", but must be FP32, FP16 or BF16");
    }
    v1::TensorInfo& info = *header.add_tensors();
    info.set_name(name);
    *info.mutable_shape() = input.tensor->shape();
    for (const v1::DType dtype : {v1::DTYPE_F32, v1::DTYPE_F16, v1::DTYPE_BF16}) {
      if (input.tensor->datatype() == KServeName(dtype)) info.set_dtype(dtype);
    }
    inference.bytes[name] = input.bytes;
  }
  if (inputs.contains("block_mask")) {
    RETURN_IF_ERROR(AddBlockMask(inputs.at("block_mask"), mask.block_size(), header));
  } else if (request.parameters().contains("block_size")) {
    return Invalid("parameters has block_size, but inputs has no 'block_mask'");
  }
  return inference;
}

absl::StatusOr<EncoderInference> ParseEncoderInference(const ModelInferRequest& request) {
  ASSIGN_OR_RETURN(const auto inputs,
                   FindInputs(request, {"input_ids", "attention_mask", "token_type_ids"}));
  if (!inputs.contains("input_ids")) return Invalid("inputs has no 'input_ids'");
  const Input& ids = inputs.at("input_ids");
  const auto optional = [&](const char* name) {
    return inputs.contains(name) ? &inputs.at(name) : nullptr;
  };
  for (const auto& [name, input] : inputs) {
    RETURN_IF_ERROR(CheckIntegers(input, 2, "[batch, length]"));
    if (!std::ranges::equal(input.tensor->shape(), ids.tensor->shape())) {
      return Invalid(input.HasShape(), ", but ", ids.HasShape());
    }
  }
  RETURN_IF_ERROR(CheckRange("input_ids' batch size", ids.tensor->shape(0), 1, kMaxSequences));

  EncoderInference inference = {.length = ids.tensor->shape(1)};
  v1::EncodeRequest& encode = inference.request;
  for (const ModelInferRequest::Output& output : request.outputs()) {
    if (output.name() == "logits") encode.set_pooling(v1::POOLING_LOGITS);
    if (output.name() == "scores") encode.set_pooling(v1::POOLING_SCORES);
  }
  RETURN_IF_ERROR(SetParameters(request, {&encode, encode.mutable_execution()}));
  for (int64_t row = 0; row < ids.tensor->shape(0); ++row) {
    ASSIGN_OR_RETURN(const int64_t first,
                     ReadRow(ids, optional("attention_mask"), optional("token_type_ids"), row,
                             *encode.add_sequences()));
    inference.first_rows.push_back(row * inference.length + first);
  }
  return inference;
}

}  // namespace ringattn::coordinator
