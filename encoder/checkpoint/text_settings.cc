#include "encoder/checkpoint/text_settings.h"

#include <algorithm>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "encoder/checkpoint/fingerprint.h"
#include "encoder/checkpoint/text_file.h"

namespace ringattn::encoder {
namespace {

namespace fs = std::filesystem;

constexpr char kModuleFile[] = "sentence_bert_config.json";
constexpr int64_t kMaxSentencePieceBytes = 64 << 20;

// The oldest checkpoints name the module's file after their family.
fs::path FindModuleFile(const fs::path& folder) {
  for (const char* family :
       {"bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"}) {
    fs::path file = folder / absl::StrCat("sentence_", family, "_config.json");
    if (Exists(file)) return file;
  }
  return folder / kModuleFile;
}

// Refuses each member of `arguments` that is neither `harmless` nor about where files come from.
absl::Status RefuseOthers(const Json& arguments, std::initializer_list<std::string_view> harmless) {
  constexpr std::string_view kOfTheHub[] = {
      "cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code"};
  if (!arguments.present()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto members, arguments.Members());
  for (const auto& [name, value] : members) {
    if (std::ranges::count(harmless, name) + std::ranges::count(kOfTheHub, name) == 0 &&
        name.find("dropout") == std::string::npos) {
      return value.Refuse("that is not supported");
    }
  }
  return absl::OkStatus();
}

// The arguments of each call to the tokenizer. Padding is never seen, since nothing is padded.
absl::Status CheckProcessing(const Json& processing) {
  for (const Json& arguments : {processing["common"], processing["text"]}) {
    RETURN_IF_ERROR(RefuseOthers(
        arguments, {"add_special_tokens", "max_length", "pad_to_multiple_of", "padding",
                    "padding_side", "return_attention_mask", "return_tensors", "truncation"}));
    RETURN_IF_ERROR(arguments["add_special_tokens"].Require("true"));
    RETURN_IF_ERROR(arguments["return_attention_mask"].Require("true"));
    if (!arguments["truncation"].Require("true").ok()) {
      RETURN_IF_ERROR(arguments["truncation"].Require(R"("longest_first")"));
    }
  }
  const Json chat = processing["chat_template"];
  for (const char* key : {"max_length", "sanitize_control_tokens", "truncation"}) {
    RETURN_IF_ERROR(chat[key].Require("null"));
  }
  return chat["restore_suffix"].Require("true");
}

absl::StatusOr<ModelTask> ParseTask(const Json& module) {
  struct Outputs {
    ModelTask task;
    const char* of_model;
    const char* of_module;
  };
  constexpr Named<Outputs> kTasks[] = {
      {"feature-extraction",
       {ModelTask::kFeatures, R"("last_hidden_state")", R"("token_embeddings")"}},
      {"sequence-classification", {ModelTask::kClassification, R"("logits")", R"("scores")"}},
      {"text-generation", {ModelTask::kGeneration, R"("logits")", R"("causal_logits")"}}};
  const Json field = module["transformer_task"];
  ASSIGN_OR_RETURN(const std::string name, field.StringOr(kTasks[0].name));
  ASSIGN_OR_RETURN(const Outputs outputs, LookUp(field, name, "tasks", kTasks));
  const Json modalities = module["modality_config"];
  if (!modalities.present()) return outputs.task;
  RETURN_IF_ERROR(module["module_output_name"].Require(outputs.of_module));
  const Json used = modalities["message"].Or(modalities["text"]);
  if (!used.present()) return modalities.Refuse("it takes no text");
  RETURN_IF_ERROR(used["method"].Require(R"("forward")"));
  RETURN_IF_ERROR(used["method_output_name"].Require(outputs.of_model));
  return outputs.task;
}

absl::Status CheckModule(const Json& module) {
  RETURN_IF_ERROR(module.RefuseAnyOf(
      {"document_length", "query_expansion", "query_length", "tokenizer_name_or_path"}));
  RETURN_IF_ERROR(RefuseOthers(module["model_args"].Or(module["model_kwargs"]),
                               {"add_pooling_layer", "attn_implementation", "device_map", "dtype",
                                "low_cpu_mem_usage", "torch_dtype", "use_safetensors"}));
  RETURN_IF_ERROR(RefuseOthers(
      module["config_args"].Or(module["config_kwargs"]),
      {"attn_implementation", "dtype", "output_attentions", "output_hidden_states", "return_dict",
       "torch_dtype", "unpad_inputs", "use_cache", "use_memory_efficient_attention"}));
  return CheckProcessing(module["processing_kwargs"]);
}

// Older checkpoints keep the length limit with the module, and newer ones with the tokenizer.
absl::Status ParseLimit(const Json& module, const Json& tokenizer, TextSettings& settings) {
  const Json processing = module["processing_kwargs"];
  const Json arguments = module["tokenizer_args"].Or(module["processor_kwargs"]);
  const Json chosen = processing["common"]["max_length"]
                          .Or(processing["text"]["max_length"])
                          .Or(arguments["model_max_length"])
                          .Or(module["max_seq_length"]);
  const Json limit = chosen.Or(tokenizer["model_max_length"]).Or(tokenizer["max_len"]);
  ASSIGN_OR_RETURN(const double tokens, limit.NumberOr(1e30));  // transformers' "no limit".
  if (tokens < 1) return limit.Refuse("must be at least 1");
  if (tokens <= INT32_MAX) {
    settings.max_tokens = static_cast<int64_t>(tokens);
    settings.limit_is_chosen = chosen.present();
  }
  return absl::OkStatus();
}

absl::Status AddTextFiles(const fs::path& folder, std::initializer_list<const char*> names,
                          TextSettings& settings) {
  for (const char* name : names) {
    if (!Exists(folder / name)) continue;
    ASSIGN_OR_RETURN(const std::string text, ReadText(folder / name));
    if (fs::path(name).extension() == ".json") {
      RETURN_IF_ERROR(Json::Parse(text, folder / name).status());
    }
    settings.tokenizer_files[name] = text;
  }
  return absl::OkStatus();
}

absl::Status AddSentencePieceFiles(const fs::path& folder, TextSettings& settings) {
  for (const char* name : {"sentencepiece.bpe.model", "spiece.model", "tokenizer.model"}) {
    const fs::path file = folder / name;
    if (!Exists(file)) continue;
    ASSIGN_OR_RETURN(const int64_t size, FileSize(file));
    std::string& bytes = settings.tokenizer_files[name];
    bytes.resize(std::min(size, kMaxSentencePieceBytes));
    if (size > kMaxSentencePieceBytes ||
        !std::ifstream(file, std::ios::binary).read(bytes.data(), size)) {
      return absl::InvalidArgumentError(absl::StrCat(file.string(), " cannot be read whole"));
    }
    Fingerprint::Add(bytes);
  }
  return absl::OkStatus();
}

absl::Status ReadTokenizer(const fs::path& folder, TextSettings& settings) {
  RETURN_IF_ERROR(AddTextFiles(folder,
                               {"added_tokens.json", "chat_template.jinja", "config.json",
                                "special_tokens_map.json", "tokenizer_config.json"},
                               settings));
  const fs::path file = folder / "tokenizer.json";
  if (!Exists(file)) {
    RETURN_IF_ERROR(AddTextFiles(folder, {"merges.txt", "vocab.json", "vocab.txt"}, settings));
    return AddSentencePieceFiles(folder, settings);
  }
  ASSIGN_OR_RETURN(settings.tokenizer_json, ReadText(file));
  ASSIGN_OR_RETURN(const Json tokenizer, Json::Parse(settings.tokenizer_json, file));
  const Json vocabulary = tokenizer["model"]["vocab"];
  if (vocabulary["yes"].present() && vocabulary["no"].present()) {
    ASSIGN_OR_RETURN(settings.yes_token, vocabulary["yes"].Int(0, INT32_MAX));
    ASSIGN_OR_RETURN(settings.no_token, vocabulary["no"].Int(0, INT32_MAX));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TextSettings> ReadTextSettings(const fs::path& folder, bool as_module) {
  const fs::path module_file = FindModuleFile(folder);
  ASSIGN_OR_RETURN(const Json module, Json::ReadOptionalObject(module_file));
  ASSIGN_OR_RETURN(const Json tokenizer,
                   Json::ReadOptionalObject(folder / "tokenizer_config.json"));
  RETURN_IF_ERROR(CheckModule(module));
  RETURN_IF_ERROR(tokenizer.RefuseAnyOf({"fast_tokenizer_files"}));
  TextSettings settings;
  ASSIGN_OR_RETURN(settings.lowercase, module["do_lower_case"].BoolOr(false));
  RETURN_IF_ERROR(ParseLimit(module, tokenizer, settings));
  RETURN_IF_ERROR(ReadTokenizer(folder, settings));
  if (!as_module) return settings;
  ASSIGN_OR_RETURN(settings.task, ParseTask(module));
  // A client tells a module from a plain model by this file.
  std::string& sent = settings.tokenizer_files[kModuleFile] = "{}";
  if (Exists(module_file)) {
    ASSIGN_OR_RETURN(sent, ReadText(module_file));
  }
  return settings;
}

}  // namespace ringattn::encoder
