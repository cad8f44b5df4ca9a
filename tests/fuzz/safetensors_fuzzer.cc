// The safetensors reader. An input is a whole file or, so that a header can change its length, a
// line of header, a line of data, and optionally the index that makes them a shard.
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "encoder/checkpoint/safetensors.h"
#include "tests/encoder/checkpoint.h"
#include "tests/fuzz/fuzz.h"

namespace ringattn::test {
namespace {

void Save(const std::string& input, const TempFolder& folder) {
  const std::vector<std::string> lines = absl::StrSplit(input, absl::MaxSplits('\n', 2));
  if (!input.starts_with('{') || lines.size() < 3) return folder.Write("model.safetensors", input);
  const std::string file = SafetensorsWithHeader(lines[0], lines[1]);
  if (lines[2].empty()) return folder.Write("model.safetensors", file);
  folder.Write("shard", file);
  folder.Write("model.safetensors.index.json", lines[2]);
}

void Check(const std::string& input) {
  const TempFolder folder;
  Save(input, folder);
  const absl::StatusOr<encoder::TensorIndex> tensors = encoder::IndexTensors(folder.path());
  if (!Taken(tensors.status())) return;
  for (const auto& [name, tensor] : *tensors) {
    const auto size = static_cast<int64_t>(std::filesystem::file_size(tensor.file));
    Require(tensor.offset >= 8 && tensor.bytes >= 0 && tensor.offset + tensor.bytes <= size,
            "a tensor lies within its file");
    std::vector<float> values(tensor.bytes / (tensor.dtype == "F32" ? 4 : 2));
    const bool weights = tensor.dtype == "F32" || tensor.dtype == "F16" || tensor.dtype == "BF16";
    Require(Taken(encoder::ReadTensor(tensor, 0, values)) == weights, "only floats can be read");
  }
}

}  // namespace
}  // namespace ringattn::test

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  ringattn::test::Check({data, data + size});
  return 0;
}
