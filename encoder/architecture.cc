#include "encoder/architecture.h"

#include "base/status_macros.h"
#include "encoder/families/families.h"

namespace ringattn::encoder {
namespace {

struct Family {
  absl::StatusOr<Architecture> (*describe)(const Json& config);
  absl::StatusOr<ReadoutSpec> (*describe_head)(const Json& config, int width, int labels);
  const char* prefix;
};

constexpr Named<Family> kFamilies[] = {
    {"bert", {DescribeBert, DescribeBertHead, "bert."}},
    {"distilbert", {DescribeDistilBert, DescribeDistilBertHead, "distilbert."}},
    {"gemma3_text", {DescribeGemma3, DescribeDecoderHead, "model."}},
    {"gte", {DescribeGte, DescribeBertHead, "gte."}},
    {"llama", {DescribeLlama, DescribeDecoderHead, "model."}},
    {"mistral", {DescribeMistral, DescribeDecoderHead, "model."}},
    {"mixtral", {DescribeMixtral, DescribeDecoderHead, "model."}},
    {"modernbert", {DescribeModernBert, DescribeModernBertHead, "model."}},
    {"mpnet", {DescribeMpnet, DescribeRobertaHead, "mpnet."}},
    {"new", {DescribeNew, DescribeBertHead, "new."}},
    {"nomic_bert", {DescribeNomicBert, DescribeBertHead, "nomic_bert."}},
    {"qwen2", {DescribeQwen2, DescribeDecoderHead, "model."}},
    {"qwen3", {DescribeQwen3, DescribeDecoderHead, "model."}},
    {"qwen3_moe", {DescribeQwen3Moe, DescribeDecoderHead, "model."}},
    {"roberta", {DescribeRoberta, DescribeRobertaHead, "roberta."}},
    {"t5", {DescribeT5, nullptr, "transformer."}},  // Its head reads the decoder.
    {"xlm-roberta", {DescribeRoberta, DescribeRobertaHead, "roberta."}}};

absl::StatusOr<Family> FamilyOf(const Json& config) {
  ASSIGN_OR_RETURN(const std::string name, config["model_type"].StringOr(""));
  return LookUp(config["model_type"], name, "architectures", kFamilies);
}

}  // namespace

int LinearSpec::outputs() const {
  int total = 0;
  for (const Part& part : parts) total += part.outputs;
  return total;
}

absl::StatusOr<Architecture> DescribeArchitecture(const Json& config) {
  ASSIGN_OR_RETURN(const Family family, FamilyOf(config));
  RETURN_IF_ERROR(config.RefuseAnyOf({"per_layer_config"}));
  ASSIGN_OR_RETURN(Architecture architecture, family.describe(config));
  if (config["is_causal"].truthy() && !architecture.kinds.front().attention.causal) {
    return config["is_causal"].Refuse("the rest of config.json has this model attend both ways");
  }
  ASSIGN_OR_RETURN(architecture.name, config["model_type"].String());
  architecture.naming.prefix = family.prefix;
  architecture.layers.back().feed_forward_norm.replaces_stream = true;

  // transformers 5 renamed the field.
  ASSIGN_OR_RETURN(const std::string& dtype,
                   config["dtype"].Or(config["torch_dtype"]).StringOr(""));
  if (dtype == "bfloat16") architecture.half_dtype = DType::kBF16;
  return architecture;
}

absl::StatusOr<std::optional<ReadoutSpec>> DescribeHead(const Json& config,
                                                        const Architecture& architecture,
                                                        int labels) {
  ASSIGN_OR_RETURN(const Family family, FamilyOf(config));
  if (family.describe_head == nullptr) return std::nullopt;
  return family.describe_head(config, architecture.width, labels);
}

}  // namespace ringattn::encoder
