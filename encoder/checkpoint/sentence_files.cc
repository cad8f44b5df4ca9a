#include "encoder/checkpoint/sentence_files.h"

#include <algorithm>
#include <utility>

#include "base/status_macros.h"
#include "encoder/checkpoint/json.h"
#include "encoder/checkpoint/text_file.h"

namespace ringattn::encoder {
namespace {

namespace fs = std::filesystem;

constexpr char kSupportedPooling[] = "pooling must be exactly one of cls, mean and lasttoken";

// Newer checkpoints name a mode, or a list of them.
absl::StatusOr<Pooling> ParseNamedPooling(const Json& field) {
  std::vector<Json> modes = {field};
  if (field.is_array()) {
    ASSIGN_OR_RETURN(modes, field.Items());
  }
  if (modes.size() != 1) return field.Refuse(kSupportedPooling);
  ASSIGN_OR_RETURN(const std::string mode, modes[0].String());
  if (mode == "cls") return Pooling::kCls;
  if (mode == "mean") return Pooling::kMean;
  if (mode == "lasttoken") return Pooling::kLast;
  return field.Refuse(kSupportedPooling);
}

// Older ones have a flag for each mode.
absl::StatusOr<Pooling> ParseFlaggedPooling(const Json& config) {
  constexpr std::pair<const char*, std::optional<Pooling>> kFlags[] = {
      {"pooling_mode_cls_token", Pooling::kCls},
      {"pooling_mode_mean_tokens", Pooling::kMean},
      {"pooling_mode_lasttoken", Pooling::kLast},
      {"pooling_mode_max_tokens", std::nullopt},
      {"pooling_mode_mean_sqrt_len_tokens", std::nullopt},
      {"pooling_mode_weightedmean_tokens", std::nullopt}};
  std::optional<Pooling> chosen;
  for (const auto& [flag, pooling] : kFlags) {
    ASSIGN_OR_RETURN(const bool set, config[flag].BoolOr(false));
    if (!set) continue;
    if (chosen || !pooling) return config[flag].Refuse(kSupportedPooling);
    chosen = pooling;
  }
  return chosen.value_or(Pooling::kMean);
}

absl::Status ReadPooling(const fs::path& folder, SentenceSettings& settings) {
  ASSIGN_OR_RETURN(const Json config, Json::ReadObject(folder / "config.json"));
  ASSIGN_OR_RETURN(const bool include_prompt, config["include_prompt"].BoolOr(true));
  settings.exclude_prompt = !include_prompt;
  const Json mode = config["pooling_mode"];
  ASSIGN_OR_RETURN(settings.pooling,
                   mode.present() ? ParseNamedPooling(mode) : ParseFlaggedPooling(config));
  return absl::OkStatus();
}

absl::StatusOr<DenseModule> ReadDense(const fs::path& folder) {
  static constexpr char kTanh[] = "torch.nn.modules.activation.Tanh";
  constexpr Named<bool> kIsTanh[] = {{kTanh, true}, {"torch.nn.modules.linear.Identity", false}};
  ASSIGN_OR_RETURN(const Json config, Json::ReadObject(folder / "config.json"));
  ASSIGN_OR_RETURN(const bool residual, config["use_residual"].BoolOr(false));
  if (residual) return config["use_residual"].Refuse("that is not supported");
  for (const char* field : {"module_input_name", "module_output_name"}) {
    constexpr char kPooled[] = "sentence_embedding";
    ASSIGN_OR_RETURN(const std::string& feature, config[field].StringOr(kPooled));
    if (feature != kPooled) return config[field].Refuse("Dense maps only sentence_embedding");
  }
  ASSIGN_OR_RETURN(const int outputs, config["out_features"].Int(1, kMaxWidth));
  DenseModule dense = {.folder = folder, .linear = {.parts = {{"linear", outputs}}}};
  ASSIGN_OR_RETURN(dense.linear.inputs, config["in_features"].Int(1, kMaxWidth));
  ASSIGN_OR_RETURN(dense.linear.bias, config["bias"].BoolOr(true));
  const Json activation = config["activation_function"];
  ASSIGN_OR_RETURN(const std::string name, activation.StringOr(kTanh));
  ASSIGN_OR_RETURN(dense.tanh, LookUp(activation, name, "activations", kIsTanh));
  return dense;
}

absl::StatusOr<fs::path> FolderOf(const Json& module, const fs::path& root) {
  ASSIGN_OR_RETURN(const fs::path path, module["path"].StringOr(""));
  if (path.is_absolute() || std::find(path.begin(), path.end(), "..") != path.end()) {
    return module["path"].Refuse("must be inside the checkpoint's folder");
  }
  return path.empty() ? root : root / path;
}

absl::Status ReadModules(const fs::path& folder, SentenceSettings& settings) {
  const fs::path file = folder / "modules.json";
  if (!Exists(file)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string text, ReadText(file));
  ASSIGN_OR_RETURN(const Json document, Json::Parse(text, file));
  ASSIGN_OR_RETURN(const std::vector<Json> modules, document.Items());
  for (size_t i = 0; i < modules.size(); ++i) {
    ASSIGN_OR_RETURN(const std::string type, modules[i]["type"].String());
    ASSIGN_OR_RETURN(const fs::path module_folder, FolderOf(modules[i], folder));
    // The classes have moved between packages, and kept their names.
    const std::string name =
        type.starts_with("sentence_transformers.") ? type.substr(type.rfind('.') + 1) : "";
    if (i == 0 && name == "Transformer") {
      settings.model_folder = module_folder;
    } else if (i == 1 && name == "Pooling") {
      RETURN_IF_ERROR(ReadPooling(module_folder, settings));
    } else if (i >= 2 && name == "Dense" && !settings.normalize) {
      ASSIGN_OR_RETURN(settings.dense.emplace_back(), ReadDense(module_folder));
    } else if (i >= 2 && name == "Normalize") {
      settings.normalize = true;
    } else {
      return modules[i]["type"].Refuse(
          "the supported modules are Transformer, Pooling, Dense and Normalize, in that order");
    }
  }
  return absl::OkStatus();
}

absl::Status ReadPrompts(const fs::path& folder, SentenceSettings& settings) {
  ASSIGN_OR_RETURN(const Json config,
                   Json::ReadOptionalObject(folder / "config_sentence_transformers.json"));
  if (config["truncate_dim"].present()) {
    return config["truncate_dim"].Refuse("remove it, and ask for as many dimensions in each call");
  }
  if (config["prompts"].present()) {
    ASSIGN_OR_RETURN(const auto prompts, config["prompts"].Members());
    for (const auto& [name, prompt] : prompts) {
      ASSIGN_OR_RETURN(settings.prompts[name], prompt.StringOr(""));
    }
  }
  const Json chosen = config["default_prompt_name"];
  ASSIGN_OR_RETURN(settings.default_prompt_name, chosen.StringOr(""));
  if (chosen.present() && !settings.prompts.contains(settings.default_prompt_name)) {
    return chosen.Refuse("no prompt has that name");
  }
  return absl::OkStatus();
}

// Older checkpoints keep the length limit in sentence_bert_config.json, newer ones with the
// tokenizer.
absl::Status ReadTextSettings(SentenceSettings& settings) {
  const fs::path& folder = settings.model_folder;
  ASSIGN_OR_RETURN(const Json config,
                   Json::ReadOptionalObject(folder / "sentence_bert_config.json"));
  ASSIGN_OR_RETURN(const Json tokenizer,
                   Json::ReadOptionalObject(folder / "tokenizer_config.json"));
  ASSIGN_OR_RETURN(settings.lowercase, config["do_lower_case"].BoolOr(false));

  const Json limit = config["max_seq_length"].Or(tokenizer["model_max_length"]);
  ASSIGN_OR_RETURN(const double tokens, limit.NumberOr(1e30));  // transformers' "no limit".
  if (tokens < 1) return limit.Refuse("must be at least 1");
  if (tokens <= INT32_MAX) settings.max_tokens = static_cast<int64_t>(tokens);

  if (const fs::path file = folder / "tokenizer.json"; Exists(file)) {
    ASSIGN_OR_RETURN(settings.tokenizer_json, ReadText(file));
    RETURN_IF_ERROR(Json::Parse(settings.tokenizer_json, file).status());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<SentenceSettings> ReadSentenceSettings(const fs::path& folder) {
  SentenceSettings settings = {.model_folder = folder};
  RETURN_IF_ERROR(ReadPrompts(folder, settings));
  RETURN_IF_ERROR(ReadModules(folder, settings));
  RETURN_IF_ERROR(ReadTextSettings(settings));
  return settings;
}

}  // namespace ringattn::encoder
