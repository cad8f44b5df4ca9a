// A LoRA adapter, as PEFT saves it beside a model's weights.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "encoder/checkpoint/safetensors.h"

namespace ringattn::encoder {

// Adds scale * b * a to a weight. For a table of embeddings, it adds the transpose of that.
struct LowRankUpdate {
  StoredTensor a;  // [rank, inputs]
  StoredTensor b;  // [outputs, rank]
  float scale = 1;
  bool transposed = false;
};

// Both maps go by the name of the model's tensor.
struct Adapter {
  std::map<std::string, LowRankUpdate> updates;
  TensorIndex replacements;  // Tensors that were trained whole, such as a classifier's.
  // Those of them that began as copies, so that a tensor which is tied to one keeps the original.
  std::set<std::string> copies;
};

struct AdapterSettings {
  double alpha = 0;
  int64_t rank = 0;  // 0: each module has its own.
  bool rank_stabilized = false;
  bool classifies = false;  // With a head of its own, whatever the model's class is.
  std::vector<std::string> copied_modules;  // The ends of their names.
};

// Empty without an adapter_config.json. Anything but plain LoRA is refused by name.
absl::StatusOr<std::optional<AdapterSettings>> ReadAdapterSettings(
    const std::filesystem::path& folder);

// Empty if the folder has none.
absl::StatusOr<Adapter> ReadAdapter(const std::filesystem::path& folder);

}  // namespace ringattn::encoder
