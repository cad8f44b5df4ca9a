#include "encoder/checkpoint/description.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "encoder/checkpoint/adapter.h"
#include "encoder/checkpoint/text_file.h"

namespace ringattn::encoder {
namespace {

namespace fs = std::filesystem;

// As sentence-transformers' CrossEncoder chooses for a checkpoint without modules.
absl::StatusOr<ModelTask> TaskOfClass(const Json& config) {
  if (!config["architectures"].truthy()) return ModelTask::kFeatures;
  ASSIGN_OR_RETURN(const std::vector<Json> classes, config["architectures"].Items());
  ASSIGN_OR_RETURN(const std::string name, classes.front().String());
  if (name.ends_with("ForSequenceClassification")) return ModelTask::kClassification;
  return name.ends_with("ForCausalLM") ? ModelTask::kGeneration : ModelTask::kFeatures;
}

std::vector<std::string> NumberedLabels(int count) {
  std::vector<std::string> labels(count);
  for (int i = 0; i < count; ++i) labels[i] = absl::StrCat("LABEL_", i);
  return labels;
}

absl::StatusOr<std::vector<std::string>> ParseLabels(const Json& config) {
  const Json names = config["id2label"];
  int64_t named = 2;
  if (names.present()) {
    ASSIGN_OR_RETURN(const auto members, names.Members());
    named = std::ssize(members);
    if (named == 0 || named > kMaxWidth) return names.Refuse("must name each label");
  }
  ASSIGN_OR_RETURN(const int count, config["num_labels"].IntOr(named, 1, kMaxWidth));
  std::vector<std::string> labels = NumberedLabels(count);
  for (int i = 0; i < count && count == named; ++i) {
    labels[i] = names[absl::StrCat(i)].String().value_or(labels[i]);
  }
  return labels;
}

// config.json is the base model's, so only an adapter's own head tells how many labels it has.
absl::Status CountAdaptersLabels(const Json& config, const Description& model,
                                 std::vector<std::string>& labels) {
  const fs::path& folder = model.settings.model_folder;
  ASSIGN_OR_RETURN(const auto readout, DescribeHead(config, model.architecture, 1));
  if (!readout || !Exists(folder / "adapter_model.safetensors")) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Adapter adapter, ReadAdapter(folder));
  const auto& last = std::get<LinearSpec>(readout->steps.back().operation);
  const auto found = adapter.replacements.find(last.parts.front().name + ".weight");
  if (found == adapter.replacements.end() || found->second.shape.empty()) return absl::OkStatus();
  const int64_t count = std::clamp<int64_t>(found->second.shape.front(), 1, kMaxWidth);
  if (count != std::ssize(labels)) labels = NumberedLabels(static_cast<int>(count));
  return absl::OkStatus();
}

absl::Status DescribeClassifier(const Json& config, Description& model) {
  Head head;
  ASSIGN_OR_RETURN(head.labels, ParseLabels(config));
  RETURN_IF_ERROR(CountAdaptersLabels(config, model, head.labels));
  ASSIGN_OR_RETURN(const auto readout,
                   DescribeHead(config, model.architecture, std::ssize(head.labels)));
  if (!readout) {
    model.warnings.push_back(absl::StrCat("the classification head of ", model.architecture.name,
                                          " reads its decoder, so this model gives no scores"));
    return absl::OkStatus();
  }
  head.readout = *readout;
  model.head = head;
  return absl::OkStatus();
}

// A language model scores a text by how much rather it would go on with one token than another.
absl::Status DescribeAnswer(const Json& config, Description& model) {
  const TableSpec& words = model.architecture.words;
  const SentenceSettings& settings = model.settings;
  AnswerSpec answer = {.table = {"lm_head", words.rows}};
  ASSIGN_OR_RETURN(const bool tied,
                   config["tie_word_embeddings"].BoolOr(model.architecture.name == "gemma3_text"));
  if (tied) answer.tied = words.name;
  if (settings.answer) {
    const Json& module = *settings.answer;
    RETURN_IF_ERROR(module["module_input_name"].Require(R"("causal_logits")"));
    RETURN_IF_ERROR(config.RefuseAnyOf({"final_logit_softcapping"}));
    ASSIGN_OR_RETURN(answer.yes, module["true_token_id"].Int(0, words.rows - 1));
    if (module["false_token_id"].present()) {
      ASSIGN_OR_RETURN(answer.no, module["false_token_id"].Int(0, words.rows - 1));
    }
  } else {
    answer.yes = settings.text.yes_token.value_or(words.rows);
    answer.no = settings.text.no_token;
    if (answer.yes >= words.rows || answer.no >= words.rows ||
        config["final_logit_softcapping"].truthy()) {
      return absl::OkStatus();
    }
  }
  model.head = Head{.readout = {{Pooling::kLast}, {{answer}}},
                    .labels = NumberedLabels(1),
                    .declared = settings.answer.has_value()};
  return absl::OkStatus();
}

// `saved_for` is the task of the weights, which sentence-transformers' modules may overrule.
absl::Status DescribeScores(const Json& config, const absl::StatusOr<ModelTask>& saved_for,
                            Description& model) {
  const SentenceSettings& settings = model.settings;
  ASSIGN_OR_RETURN(const ModelTask task,
                   settings.text.task ? absl::StatusOr<ModelTask>(*settings.text.task) : saved_for);
  const bool pooled = !settings.readout.poolings.empty();
  if ((pooled && task != ModelTask::kFeatures) ||
      (settings.answer && task != ModelTask::kGeneration)) {
    return absl::InvalidArgumentError(
        absl::StrCat(settings.model_folder.string(),
                     ": transformer_task does not give what the modules in modules.json take"));
  }
  if (settings.scores) {
    model.head = Head{settings.readout, NumberedLabels(*settings.scores)};
  } else if (task == ModelTask::kClassification) {
    RETURN_IF_ERROR(DescribeClassifier(config, model));
  } else if (task == ModelTask::kGeneration) {
    RETURN_IF_ERROR(DescribeAnswer(config, model));
  }
  if (!model.head) return absl::OkStatus();
  Json function = config["sentence_transformers"]["activation_fn"].Or(
      config["sbert_ce_default_activation_function"]);
  if (settings.score_function) function = settings.score_function->Or(function);
  const Function usual = model.head->labels.size() == 1 ? Function::kSigmoid : Function::kIdentity;
  ASSIGN_OR_RETURN(model.head->score_function, ParseTorchFunction(function, usual));
  return absl::OkStatus();
}

ReadoutSpec DescribeEmbedding(const Description& model) {
  ReadoutSpec readout = model.settings.readout;
  if (model.settings.scores) readout.steps.pop_back();
  // Only the last token of a causal model has seen the whole text.
  const bool causal = model.architecture.kinds.front().attention.causal;
  if (readout.poolings.empty()) readout.poolings = {causal ? Pooling::kLast : Pooling::kMean};
  return readout;
}

// The hub's client keeps each commit in snapshots/COMMIT.
std::string RevisionOf(const fs::path& folder) {
  std::error_code ignored;
  const fs::path real = fs::canonical(folder, ignored);
  const std::string name = real.filename().string();
  const bool commit = name.size() == 40 && std::ranges::all_of(name, absl::ascii_isxdigit);
  return commit && real.parent_path().filename() == "snapshots" ? name : "";
}

// These change only some results, or none that transformers gives, so the model is still of use.
void WarnOfFields(const Json& config, Description& model) {
  const std::string& family = model.architecture.name;
  if (config["auto_map"].truthy() && family != "new" && family != "nomic_bert") {
    model.warnings.push_back(absl::StrCat(
        "config.json has an auto_map. That code is never run, so results are those of ",
        "transformers' own ", family, ", and differ if the checkpoint's code does"));
  }
  if (config["dual_chunk_attention_config"].truthy()) {
    model.warnings.emplace_back(
        "config.json has a dual_chunk_attention_config. As in transformers, it is not applied, so "
        "results past its original_max_position_embeddings are not those that the authors meant");
  }
  if (!config["tie_last_hidden_states"].BoolOr(true).value_or(true)) {
    model.warnings.emplace_back(
        "config.json turns tie_last_hidden_states off, but the last of the layers still gives the "
        "state after the final norm");
  }
}

absl::StatusOr<Json> ReadConfig(const fs::path& folder) {
  if (!Exists(folder / "config.json") && Exists(folder / "adapter_config.json")) {
    return absl::InvalidArgumentError(
        absl::StrCat(folder.string(), " holds an adapter without the model that it adapts. ",
                     "`ringattn fetch` gives a folder with both."));
  }
  return Json::ReadObject(folder / "config.json");
}

}  // namespace

absl::StatusOr<Description> ReadDescription(const fs::path& folder, bool config_only) {
  if (std::error_code ignored; !fs::is_directory(folder, ignored)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the model ", folder.string(), " is not a folder"));
  }
  Description model = {.settings = {.model_folder = folder}, .revision = RevisionOf(folder)};
  std::optional<AdapterSettings> adapter;
  if (!config_only) {
    ASSIGN_OR_RETURN(model.settings, ReadSentenceSettings(folder));
    ASSIGN_OR_RETURN(adapter, ReadAdapterSettings(model.settings.model_folder));
  }
  ASSIGN_OR_RETURN(const Json config, ReadConfig(model.settings.model_folder));
  ASSIGN_OR_RETURN(model.architecture, DescribeArchitecture(config));
  ASSIGN_OR_RETURN(model.quantization, ParseQuantization(config));
  if (model.quantization) model.warnings = model.quantization->warnings;
  const Json file = config["transformers_weights"];
  ASSIGN_OR_RETURN(model.weights_file, file.StringOr(""));
  if (fs::path(model.weights_file).has_parent_path()) {
    return file.Refuse("must be a file in the same folder");
  }
  model.embedding = DescribeEmbedding(model);
  const absl::StatusOr<ModelTask> task =
      adapter && adapter->classifies ? ModelTask::kClassification : TaskOfClass(config);
  RETURN_IF_ERROR(DescribeScores(config, task, model));
  if (task.value_or(ModelTask::kFeatures) != ModelTask::kGeneration) {
    model.architecture.language_head.reset();
  }
  WarnOfFields(config, model);
  return model;
}

}  // namespace ringattn::encoder
