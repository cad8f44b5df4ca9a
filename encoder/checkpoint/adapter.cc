#include "encoder/checkpoint/adapter.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/invalid.h"
#include "base/status_macros.h"
#include "encoder/checkpoint/json.h"
#include "encoder/checkpoint/text_file.h"

namespace ringattn::encoder {
namespace {

namespace fs = std::filesystem;

// The other ways to start an adapter also change the base weights, and that change is not saved.
absl::Status CheckInitialization(const Json& field) {
  if (field.BoolOr(true).ok()) return absl::OkStatus();
  constexpr Named<bool> kHarmless[] = {
      {"gaussian", true}, {"eva", true}, {"orthogonal", true}, {"mica", true}, {"nora", true}};
  ASSIGN_OR_RETURN(const std::string name, field.String());
  return LookUp(field, name, "ways to start an adapter", kHarmless).status();
}

// Moves every pair of tensors whose names end in `a` and `b` from `tensors` to `adapter`.
absl::Status TakePairs(const AdapterSettings& settings, const char* a, const char* b,
                       bool transposed, TensorIndex& tensors, Adapter& adapter) {
  for (auto first = tensors.begin(); first != tensors.end();) {
    absl::string_view module = first->first;
    const auto second =
        absl::ConsumeSuffix(&module, a) ? tensors.find(absl::StrCat(module, b)) : tensors.end();
    if (second == tensors.end()) {
      ++first;
      continue;
    }
    LowRankUpdate update = {first->second, second->second, 1, transposed};
    const int64_t rank = update.a.shape.size() == 2 ? update.a.shape[0] : 0;
    if (rank == 0 || update.b.shape.size() != 2 || update.b.shape[1] != rank ||
        (settings.rank > 0 && rank != settings.rank)) {
      return absl::InvalidArgumentError(
          absl::StrCat(update.a.file.string(), ": the two matrices of ", module,
                       " do not have the rank that r has in adapter_config.json"));
    }
    update.scale = settings.alpha / (settings.rank_stabilized ? std::sqrt(rank) : 1.0 * rank);
    adapter.updates.emplace(absl::StrCat(module, ".weight"), std::move(update));
    tensors.erase(second);
    first = tensors.erase(first);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::optional<AdapterSettings>> ReadAdapterSettings(const fs::path& folder) {
  const fs::path file = folder / "adapter_config.json";
  if (!Exists(file)) return std::nullopt;
  ASSIGN_OR_RETURN(const Json config, Json::ReadObject(file));
  RETURN_IF_ERROR(config["peft_type"].Require(R"("LORA")"));
  // PEFT makes up an alpha_pattern for the target_parameters of experts, so those are named first.
  const absl::Status plain =
      config.RefuseAnyOf({"target_parameters", "alora_invocation_tokens", "alpha_pattern",
                          "arrow_config", "layer_replication", "lora_bias",
                          "trainable_token_indices", "use_bdlora", "use_dora", "use_qalora"});
  if (!plain.ok()) return Invalid(plain.message(), ". Merge the adapter with PEFT");
  RETURN_IF_ERROR(CheckInitialization(config["init_lora_weights"]));
  AdapterSettings settings;
  ASSIGN_OR_RETURN(settings.alpha, config["lora_alpha"].NumberOr(8));
  ASSIGN_OR_RETURN(settings.rank_stabilized, config["use_rslora"].BoolOr(false));
  if (!config["rank_pattern"].truthy()) {
    ASSIGN_OR_RETURN(settings.rank, config["r"].IntOr(8, 1, INT32_MAX));
  }
  ASSIGN_OR_RETURN(const std::string task, config["task_type"].StringOr(""));
  settings.classifies = task == "SEQ_CLS";
  if (config["modules_to_save"].truthy() && !config["ensure_weight_tying"].truthy()) {
    ASSIGN_OR_RETURN(const std::vector<Json> modules, config["modules_to_save"].Items());
    for (const Json& module : modules) {
      ASSIGN_OR_RETURN(settings.copied_modules.emplace_back(), module.String());
    }
  }
  return settings;
}

absl::StatusOr<Adapter> ReadAdapter(const fs::path& folder) {
  Adapter adapter;
  ASSIGN_OR_RETURN(const auto settings, ReadAdapterSettings(folder));
  if (!settings) return adapter;
  ASSIGN_OR_RETURN(const TensorIndex stored, IndexTensors(folder, "adapter_model.safetensors"));
  TensorIndex& tensors = adapter.replacements;
  for (const auto& [name, tensor] : stored) {
    const absl::string_view inner = absl::StripPrefix(name, "base_model.model.");
    tensors.emplace(absl::StrReplaceAll(inner, {{".base_layer.", "."}}), tensor);
  }
  RETURN_IF_ERROR(
      TakePairs(*settings, ".lora_A.weight", ".lora_B.weight", false, tensors, adapter));
  RETURN_IF_ERROR(
      TakePairs(*settings, ".lora_embedding_A", ".lora_embedding_B", true, tensors, adapter));
  for (const auto& [name, tensor] : tensors) {
    for (const std::string& module : settings->copied_modules) {
      if (name.ends_with(module + ".weight")) adapter.copies.insert(name);
    }
    if (name.find("lora_") == std::string::npos) continue;
    return absl::InvalidArgumentError(absl::StrCat(tensor.file.string(), ": ", tensor.name,
                                                   " is not part of a plain LoRA adapter"));
  }
  return adapter;
}

}  // namespace ringattn::encoder
