// The tensors of a checkpoint, in model.safetensors or in the shards that its index lists.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace ringattn::encoder {

struct StoredTensor {
  std::string name;
  std::filesystem::path file;
  std::string dtype;  // As the file spells it.
  std::vector<int64_t> shape;
  int64_t offset = 0;  // From the start of the file.
  int64_t bytes = 0;
};

using TensorIndex = std::map<std::string, StoredTensor>;

// Reads the headers, and checks that each file holds exactly the bytes that its header describes.
// `name` is that of one file or of an index, if it is neither of the usual two.
absl::StatusOr<TensorIndex> IndexTensors(const std::filesystem::path& folder,
                                         const std::string& name = "");

// Elements of an F32, F16 or BF16 tensor, from `first` on.
absl::Status ReadTensor(const StoredTensor& tensor, int64_t first, std::span<float> values);

// The same for a tensor whose elements are bytes.
absl::Status ReadBytes(const StoredTensor& tensor, int64_t first, std::span<uint8_t> bytes);

}  // namespace ringattn::encoder
