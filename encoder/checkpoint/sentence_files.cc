#include "encoder/checkpoint/sentence_files.h"

#include <algorithm>
#include <utility>

#include "base/status_macros.h"
#include "encoder/checkpoint/json.h"
#include "encoder/checkpoint/text_file.h"

namespace ringattn::encoder {
namespace {

namespace fs = std::filesystem;

constexpr char kPooled[] = "sentence_embedding";
constexpr size_t kMaxPoolings = 16;

constexpr Named<Function> kFunctions[] = {
    {"Identity", Function::kIdentity}, {"Tanh", Function::kTanh}, {"Sigmoid", Function::kSigmoid},
    {"GELU", Function::kGelu},         {"ReLU", Function::kRelu}, {"SiLU", Function::kSilu}};

// Newer checkpoints name a mode, or a list of them.
absl::Status ParseNamedPoolings(const Json& field, std::vector<Pooling>& poolings) {
  constexpr Named<Pooling> kModes[] = {{"cls", Pooling::kCls},
                                       {"max", Pooling::kMax},
                                       {"mean", Pooling::kMean},
                                       {"mean_sqrt_len_tokens", Pooling::kSqrtMean},
                                       {"weightedmean", Pooling::kWeightedMean},
                                       {"lasttoken", Pooling::kLast}};
  std::vector<Json> modes = {field};
  if (field.is_array()) {
    ASSIGN_OR_RETURN(modes, field.Items());
  }
  if (modes.empty() || modes.size() > kMaxPoolings) {
    return field.Refuse(absl::StrCat("must name from 1 to ", kMaxPoolings, " modes"));
  }
  for (const Json& mode : modes) {
    ASSIGN_OR_RETURN(const std::string name, mode.String());
    ASSIGN_OR_RETURN(poolings.emplace_back(), LookUp(mode, name, "modes", kModes));
  }
  return absl::OkStatus();
}

// Older ones have a flag for each mode. Their vectors are joined in this order.
absl::Status ParseFlaggedPoolings(const Json& config, std::vector<Pooling>& poolings) {
  constexpr Named<Pooling> kFlags[] = {{"pooling_mode_cls_token", Pooling::kCls},
                                       {"pooling_mode_max_tokens", Pooling::kMax},
                                       {"pooling_mode_mean_tokens", Pooling::kMean},
                                       {"pooling_mode_mean_sqrt_len_tokens", Pooling::kSqrtMean},
                                       {"pooling_mode_weightedmean_tokens", Pooling::kWeightedMean},
                                       {"pooling_mode_lasttoken", Pooling::kLast}};
  for (const auto& [flag, pooling] : kFlags) {
    ASSIGN_OR_RETURN(const bool set, config[flag].BoolOr(false));
    if (set) poolings.push_back(pooling);
  }
  if (poolings.empty()) poolings = {Pooling::kMean};
  return absl::OkStatus();
}

absl::Status ReadPooling(const fs::path& folder, SentenceSettings& settings) {
  ASSIGN_OR_RETURN(const Json config, Json::ReadObject(folder / "config.json"));
  ASSIGN_OR_RETURN(const bool include_prompt, config["include_prompt"].BoolOr(true));
  settings.exclude_prompt = !include_prompt;
  const Json mode = config["pooling_mode"];
  std::vector<Pooling>& poolings = settings.readout.poolings;
  return mode.present() ? ParseNamedPoolings(mode, poolings)
                        : ParseFlaggedPoolings(config, poolings);
}

absl::Status ReadDense(const fs::path& folder, SentenceSettings& settings) {
  ASSIGN_OR_RETURN(const Json config, Json::ReadObject(folder / "config.json"));
  RETURN_IF_ERROR(config.RefuseAnyOf({"use_residual"}));
  RETURN_IF_ERROR(config["module_input_name"].Require(R"("sentence_embedding")"));
  constexpr Named<bool> kGivesScores[] = {{kPooled, false}, {"scores", true}};
  const Json output = config["module_output_name"];
  ASSIGN_OR_RETURN(const std::string name, output.StringOr(kPooled));
  ASSIGN_OR_RETURN(const bool scores, LookUp(output, name, "outputs", kGivesScores));

  ASSIGN_OR_RETURN(const int outputs, config["out_features"].Int(1, kMaxWidth));
  LinearSpec linear = {.parts = {{"linear", outputs}}};
  ASSIGN_OR_RETURN(linear.inputs, config["in_features"].Int(1, kMaxWidth));
  ASSIGN_OR_RETURN(linear.bias, config["bias"].BoolOr(true));
  ASSIGN_OR_RETURN(const Function function,
                   ParseTorchFunction(config["activation_function"], Function::kTanh));
  settings.readout.steps.push_back({linear, function, folder});
  if (scores) settings.scores = outputs;
  return absl::OkStatus();
}

// One that neither reads nor writes the pooled vector changes nothing, once that has been made.
absl::Status ReadNormalize(const fs::path& folder, SentenceSettings& settings) {
  ASSIGN_OR_RETURN(const Json config, Json::ReadOptionalObject(folder / "config.json"));
  const Json input = config["module_input_name"];
  ASSIGN_OR_RETURN(const std::string from, input.StringOr(kPooled));
  ASSIGN_OR_RETURN(const std::string to, config["module_output_name"].StringOr(from));
  const bool pooled = !settings.readout.poolings.empty();
  if (to != (pooled ? kPooled : "token_embeddings")) return absl::OkStatus();
  if (!pooled || from != kPooled) return input.Refuse("only the pooled vector can be normalised");
  settings.readout.steps.push_back({UnitLength()});
  return absl::OkStatus();
}

absl::StatusOr<fs::path> FolderOf(const Json& module, const fs::path& root) {
  ASSIGN_OR_RETURN(const fs::path path, module["path"].StringOr(""));
  if (path.is_absolute() || std::find(path.begin(), path.end(), "..") != path.end()) {
    return module["path"].Refuse("must be inside the checkpoint's folder");
  }
  return path.empty() ? root : root / path;
}

absl::Status ReadModule(const Json& module, bool first, const fs::path& root,
                        SentenceSettings& settings) {
  ASSIGN_OR_RETURN(const std::string type, module["type"].String());
  ASSIGN_OR_RETURN(const fs::path folder, FolderOf(module, root));
  // The classes have moved between packages, and kept their names.
  const std::string name =
      type.starts_with("sentence_transformers.") ? type.substr(type.rfind('.') + 1) : "";
  if (first && name == "Transformer") {
    settings.model_folder = folder;
    return absl::OkStatus();
  }
  const bool pooled = !settings.readout.poolings.empty();
  if (!first && !settings.scores && !settings.answer) {
    if (name == "Dropout") return absl::OkStatus();
    if (name == "Normalize") return ReadNormalize(folder, settings);
    if (name == "Pooling" && !pooled) return ReadPooling(folder, settings);
    if (name == "Dense" && pooled) return ReadDense(folder, settings);
    if (name == "LayerNorm" && pooled) {
      settings.readout.steps.push_back({NormSpec{"norm", 1e-5F}, Function::kIdentity, folder});
      return absl::OkStatus();
    }
    if (name == "LogitScore" && !pooled) {
      ASSIGN_OR_RETURN(settings.answer, Json::ReadObject(folder / "config.json"));
      return absl::OkStatus();
    }
  }
  return module["type"].Refuse(
      "the supported modules are Transformer, and then either LogitScore, or Pooling and any of "
      "Dense, LayerNorm, Dropout and Normalize");
}

absl::Status ReadModules(const fs::path& folder, SentenceSettings& settings) {
  const fs::path file = folder / "modules.json";
  if (!Exists(file)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string text, ReadText(file));
  ASSIGN_OR_RETURN(const Json document, Json::Parse(text, file));
  ASSIGN_OR_RETURN(const std::vector<Json> modules, document.Items());
  for (size_t i = 0; i < modules.size(); ++i) {
    RETURN_IF_ERROR(ReadModule(modules[i], i == 0, folder, settings));
  }
  // A call's `dimensions` comes before the last normalisation.
  std::vector<StepSpec>& steps = settings.readout.steps;
  while (!steps.empty() && std::holds_alternative<UnitLength>(steps.back().operation)) {
    steps.pop_back();
    settings.normalize = true;
  }
  return absl::OkStatus();
}

absl::Status ReadModelSettings(const fs::path& folder, SentenceSettings& settings) {
  ASSIGN_OR_RETURN(const Json config,
                   Json::ReadOptionalObject(folder / "config_sentence_transformers.json"));
  constexpr Named<bool> kKinds[] = {{"SentenceTransformer", false}, {"CrossEncoder", true}};
  ASSIGN_OR_RETURN(const std::string kind, config["model_type"].StringOr(kKinds[0].name));
  ASSIGN_OR_RETURN(const bool scores, LookUp(config["model_type"], kind, "kinds", kKinds));
  if (scores) settings.score_function = config["activation_fn"];
  ASSIGN_OR_RETURN(settings.truncate_dim, config["truncate_dim"].IntOr(0, 1, INT32_MAX));
  if (config["prompts"].present()) {
    ASSIGN_OR_RETURN(const auto prompts, config["prompts"].Members());
    for (const auto& [name, prompt] : prompts) {
      ASSIGN_OR_RETURN(settings.prompts[name], prompt.StringOr(""));
    }
  }
  const Json chosen = config["default_prompt_name"];
  ASSIGN_OR_RETURN(const std::string name, chosen.StringOr(""));
  if (name == "query" || name == "document") settings.prompts.try_emplace(name);  // In any model.
  if (chosen.present() && !settings.prompts.contains(name)) {
    return chosen.Refuse("no prompt has that name");
  }
  settings.default_prompt_name = name;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<SentenceSettings> ReadSentenceSettings(const fs::path& folder) {
  SentenceSettings settings = {.model_folder = folder};
  RETURN_IF_ERROR(ReadModelSettings(folder, settings));
  RETURN_IF_ERROR(ReadModules(folder, settings));
  ASSIGN_OR_RETURN(settings.text,
                   ReadTextSettings(settings.model_folder, Exists(folder / "modules.json")));
  return settings;
}

absl::StatusOr<Function> ParseTorchFunction(const Json& field, Function fallback) {
  if (!field.present()) return fallback;
  ASSIGN_OR_RETURN(const std::string path, field.String());
  const std::string name = path.starts_with("torch.nn.") ? path.substr(path.rfind('.') + 1) : "";
  return LookUp(field, name, "classes of torch.nn", kFunctions);
}

const char* NameOf(Function function) {
  return std::ranges::find(kFunctions, function, &Named<Function>::value)->name;
}

}  // namespace ringattn::encoder
