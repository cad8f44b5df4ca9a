#include "encoder/checkpoint/quantization.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"

namespace ringattn::encoder {
namespace {

using Names = std::initializer_list<const char*>;

bool IsOneOf(const std::string& name, Names names) { return std::ranges::count(names, name) > 0; }

absl::Status RefuseOthers(const Json& object, Names known) {
  ASSIGN_OR_RETURN(const auto members, object.Members());
  for (const auto& [name, value] : members) {
    if (value.truthy() && !IsOneOf(name, known)) return value.Refuse("that is not supported");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> OneOf(const Json& field, const std::string& fallback, Names names) {
  ASSIGN_OR_RETURN(std::string name, field.StringOr(fallback));
  absl::AsciiStrToLower(&name);
  if (IsOneOf(name, names)) return name;
  return field.Refuse(absl::StrCat("the supported values are: ", absl::StrJoin(names, ", ")));
}

absl::StatusOr<ScaleBlock> ParseBlock(const Json& field) {
  ASSIGN_OR_RETURN(const std::vector<Json> sizes, field.Items());
  if (sizes.size() != 2) return field.Refuse("must be rows and columns");
  ScaleBlock block;
  ASSIGN_OR_RETURN(block.rows, sizes[0].Int(1, INT32_MAX));
  ASSIGN_OR_RETURN(block.columns, sizes[1].Int(1, INT32_MAX));
  return block;
}

std::string StaticScalesWarning(const Json& field) {
  return absl::StrCat("config.json's ", field.field(), " asks for fixed scales of activations. ",
                      "Those are not used: in FP8, each token has scales of its own");
}

absl::StatusOr<Quantization> ParseFineGrained(const Json& settings) {
  RETURN_IF_ERROR(RefuseOthers(
      settings,
      {"quant_method", "activation_scheme", "weight_block_size", "dequantize", "fmt", "scale_fmt",
       "expert_dtype", "modules_to_not_convert", "modules_to_convert", "ignored_layers"}));
  RETURN_IF_ERROR(settings["fmt"].Require(R"("e4m3")"));
  RETURN_IF_ERROR(settings["expert_dtype"].Require(R"("fp8")"));
  RETURN_IF_ERROR(OneOf(settings["scale_fmt"], "float", {"float", "ue8m0"}).status());
  Quantization quantization;
  ASSIGN_OR_RETURN(const bool dequantize, settings["dequantize"].BoolOr(false));
  quantization.multiplies_in_fp8 = !dequantize;
  if (const Json block = settings["weight_block_size"]; block.present()) {
    ASSIGN_OR_RETURN(quantization.blocks.emplace_back(), ParseBlock(block));
  } else if (!block.is_null()) {
    quantization.blocks.push_back({128, 128});
  }
  const Json scheme = settings["activation_scheme"];
  ASSIGN_OR_RETURN(const std::string scales, OneOf(scheme, "dynamic", {"dynamic", "static"}));
  if (scales == "static") quantization.warnings.push_back(StaticScalesWarning(scheme));
  return quantization;
}

// The observer and the order of calibration leave no trace in what is stored.
absl::Status CheckIsFp8(const Json& numbers) {
  RETURN_IF_ERROR(RefuseOthers(
      numbers, {"type", "num_bits", "symmetric", "strategy", "group_size", "block_structure",
                "dynamic", "actorder", "observer", "observer_kwargs", "scale_dtype", "zp_dtype"}));
  RETURN_IF_ERROR(OneOf(numbers["type"], "int", {"float"}).status());
  RETURN_IF_ERROR(numbers["num_bits"].Require("8"));
  RETURN_IF_ERROR(numbers["symmetric"].Require("true"));
  if (!numbers["actorder"].truthy()) return absl::OkStatus();
  return OneOf(numbers["actorder"], "", {"weight", "static"}).status();
}

absl::StatusOr<ScaleBlock> ParseWeightBlock(const Json& weights) {
  RETURN_IF_ERROR(CheckIsFp8(weights));
  RETURN_IF_ERROR(weights.RefuseAnyOf({"dynamic"}));
  ASSIGN_OR_RETURN(const int64_t group, weights["group_size"].IntOr(0, -1, INT32_MAX));
  const char* implied = group == 0 ? "tensor" : group < 0 ? "channel" : "group";
  ASSIGN_OR_RETURN(const std::string strategy,
                   OneOf(weights["strategy"], implied, {"tensor", "channel", "group", "block"}));
  if (strategy == "block") return ParseBlock(weights["block_structure"]);
  if (strategy == "tensor") return ScaleBlock{};
  if (strategy == "channel") return ScaleBlock{.rows = 1};
  ASSIGN_OR_RETURN(const int64_t columns, weights["group_size"].Int(1, INT32_MAX));
  return ScaleBlock{1, columns};
}

absl::Status CheckFormat(const Json& format, const std::string& fallback) {
  return OneOf(format, fallback, {"float-quantized", "naive-quantized", "mixed-precision"})
      .status();
}

absl::Status AddGroup(const Json& group, Quantization& quantization) {
  RETURN_IF_ERROR(RefuseOthers(group, {"targets", "weights", "input_activations", "format"}));
  ASSIGN_OR_RETURN(quantization.blocks.emplace_back(), ParseWeightBlock(group["weights"]));
  RETURN_IF_ERROR(CheckFormat(group["format"], "float-quantized"));
  const Json activations = group["input_activations"];
  if (!activations.present()) {
    quantization.multiplies_in_fp8 = false;
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(CheckIsFp8(activations));
  if (!activations["dynamic"].truthy()) {
    quantization.warnings.push_back(StaticScalesWarning(activations["dynamic"]));
  }
  return absl::OkStatus();
}

absl::StatusOr<Quantization> ParseCompressedTensors(const Json& settings) {
  RETURN_IF_ERROR(RefuseOthers(
      settings, {"quant_method", "config_groups", "format", "quantization_status", "ignore",
                 "global_compression_ratio", "version", "sparsity_config", "dequantize"}));
  Quantization quantization;
  ASSIGN_OR_RETURN(const bool dequantize, settings["dequantize"].BoolOr(false));
  quantization.multiplies_in_fp8 = !dequantize;
  ASSIGN_OR_RETURN(const auto groups, settings["config_groups"].Members());
  for (const auto& [name, group] : groups) RETURN_IF_ERROR(AddGroup(group, quantization));
  RETURN_IF_ERROR(CheckFormat(settings["format"], ""));
  RETURN_IF_ERROR(settings["sparsity_config"]["format"].Require(R"("dense")"));
  RETURN_IF_ERROR(
      OneOf(settings["quantization_status"], "compressed", {"compressed", "frozen"}).status());
  return quantization;
}

}  // namespace

absl::StatusOr<std::optional<Quantization>> ParseQuantization(const Json& config) {
  const Json settings = config["quantization_config"];
  if (!settings.present()) return std::nullopt;
  const std::string method = settings["quant_method"].String().value_or("");
  if (method == "fp8") return ParseFineGrained(settings);
  if (method == "compressed-tensors") return ParseCompressedTensors(settings);
  return settings["quant_method"].Refuse(
      "the only quantised checkpoints that load are in FP8, by fp8 or compressed-tensors");
}

}  // namespace ringattn::encoder
