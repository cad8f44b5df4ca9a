#include "encoder/architecture.h"

#include "base/status_macros.h"
#include "encoder/families/families.h"

namespace ringattn::encoder {
namespace {

using Family = absl::StatusOr<Architecture> (*)(const Json& config);
constexpr Named<Family> kFamilies[] = {
    {"bert", DescribeBert},          {"llama", DescribeLlama},
    {"mistral", DescribeMistral},    {"modernbert", DescribeModernBert},
    {"qwen2", DescribeQwen2},        {"qwen3", DescribeQwen3},
    {"roberta", DescribeRoberta},    {"t5", DescribeT5},
    {"xlm-roberta", DescribeRoberta}};

}  // namespace

int LinearSpec::outputs() const {
  int total = 0;
  for (const Part& part : parts) total += part.outputs;
  return total;
}

absl::StatusOr<Architecture> DescribeArchitecture(const Json& config) {
  ASSIGN_OR_RETURN(const std::string name, config["model_type"].StringOr(""));
  ASSIGN_OR_RETURN(const Family describe,
                   LookUp(config["model_type"], name, "architectures", kFamilies));
  if (config["quantization_config"].present()) {
    return config["quantization_config"].Refuse("quantised checkpoints are not supported");
  }
  ASSIGN_OR_RETURN(Architecture architecture, describe(config));
  architecture.name = name;
  architecture.layers.back().feed_forward_norm.replaces_stream = true;

  // transformers 5 renamed the field.
  ASSIGN_OR_RETURN(const std::string& dtype,
                   config["dtype"].Or(config["torch_dtype"]).StringOr(""));
  if (dtype == "bfloat16") architecture.half_dtype = DType::kBF16;
  return architecture;
}

}  // namespace ringattn::encoder
