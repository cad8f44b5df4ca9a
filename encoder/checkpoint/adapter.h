// A LoRA adapter, as PEFT saves it beside a model's weights.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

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
};

struct AdapterSettings {
  double alpha = 0;
  int64_t rank = 0;  // 0: each module has its own.
  bool rank_stabilized = false;
};

// Empty without an adapter_config.json. Anything but plain LoRA is refused by name.
absl::StatusOr<std::optional<AdapterSettings>> ReadAdapterSettings(
    const std::filesystem::path& folder);

// Empty if the folder has none.
absl::StatusOr<Adapter> ReadAdapter(const std::filesystem::path& folder);

}  // namespace ringattn::encoder
