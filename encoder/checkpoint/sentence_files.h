// What a checkpoint says beside its architecture: sentence-transformers' files and the tokenizer's.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "encoder/architecture.h"
#include "encoder/encoder.h"

namespace ringattn::encoder {

struct DenseModule {
  std::filesystem::path folder;
  LinearSpec linear;
  bool tanh = false;
};

struct SentenceSettings {
  std::filesystem::path model_folder;  // Holds config.json and the weights.
  std::optional<Pooling> pooling;
  bool exclude_prompt = false;
  std::vector<DenseModule> dense;
  bool normalize = false;
  bool lowercase = false;
  int64_t max_tokens = INT64_MAX;
  std::string tokenizer_json;
  std::map<std::string, std::string> prompts;
  std::string default_prompt_name;
};

// All the files are optional. A module or a pooling mode that cannot run is refused by name.
absl::StatusOr<SentenceSettings> ReadSentenceSettings(const std::filesystem::path& folder);

}  // namespace ringattn::encoder
