// sentence-transformers' files: its modules after the model, its prompts and its other settings.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "encoder/architecture.h"
#include "encoder/checkpoint/text_settings.h"

namespace ringattn::encoder {

struct SentenceSettings {
  std::filesystem::path model_folder;  // Holds config.json and the weights.
  TextSettings text;
  // The modules after the model. Without modules.json, it has no pooling.
  ReadoutSpec readout;
  std::optional<int> scores;   // How many the last Dense module gives, if it gives scores.
  std::optional<Json> answer;  // The LogitScore module's settings.
  bool exclude_prompt = false;
  bool normalize = false;  // After `readout`.
  int truncate_dim = 0;    // If above 0, the values that are kept after that.
  std::optional<Json> score_function;
  std::map<std::string, std::string> prompts;
  std::string default_prompt_name;
};

// All the files are optional. A module or a setting that cannot run is refused by name.
absl::StatusOr<SentenceSettings> ReadSentenceSettings(const std::filesystem::path& folder);

// `field` names a class of torch.nn, with its package.
absl::StatusOr<Function> ParseTorchFunction(const Json& field, Function fallback);
const char* NameOf(Function function);

}  // namespace ringattn::encoder
