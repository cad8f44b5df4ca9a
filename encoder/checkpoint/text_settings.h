// What a checkpoint says of text: the tokenizer's files, and the settings of sentence-transformers'
// Transformer module. Clients tokenise, so this refuses at start-up whatever they would not obey.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "encoder/checkpoint/json.h"

namespace ringattn::encoder {

// The class that the model is loaded as.
enum class ModelTask { kFeatures, kClassification, kGeneration };

struct TextSettings {
  std::optional<ModelTask> task;  // Empty without modules.json.
  bool lowercase = false;
  int64_t max_tokens = INT64_MAX;
  bool limit_is_chosen = false;  // By the module, so that it goes before config.json's.
  std::string tokenizer_json;
  std::map<std::string, std::string> tokenizer_files;  // The others, by name.
  std::optional<int64_t> yes_token;
  std::optional<int64_t> no_token;
};

// `as_module` says whether a modules.json lists the folder. All the files are optional.
absl::StatusOr<TextSettings> ReadTextSettings(const std::filesystem::path& folder, bool as_module);

}  // namespace ringattn::encoder
