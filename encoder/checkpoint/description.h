// All that a checkpoint says of itself outside its weights, checked and put together.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "encoder/architecture.h"
#include "encoder/checkpoint/quantization.h"
#include "encoder/checkpoint/sentence_files.h"

namespace ringattn::encoder {

struct Head {
  ReadoutSpec readout;
  std::vector<std::string> labels;
  Function score_function = Function::kIdentity;
  // False for a plain language model, which can be asked yes or no though it is no reranker.
  bool declared = true;
};

struct Description {
  SentenceSettings settings;
  Architecture architecture;
  std::string weights_file;  // As for IndexTensors.
  ReadoutSpec embedding;
  std::optional<Head> head;
  std::string revision;
  std::vector<std::string> warnings;
  std::optional<Quantization> quantization;
};

// With `config_only`, no file but config.json is read.
absl::StatusOr<Description> ReadDescription(const std::filesystem::path& folder, bool config_only);

}  // namespace ringattn::encoder
