#include "encoder/checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "encoder/checkpoint/fingerprint.h"
#include "encoder/checkpoint/json.h"
#include "encoder/checkpoint/text_file.h"
#include "kernels/convert.h"

namespace ringattn::encoder {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

struct StoredType {
  std::string_view name;
  int64_t bytes;
};
constexpr StoredType kStoredTypes[] = {{"BOOL", 1},    {"U8", 1},      {"I8", 1},  {"F8_E4M3", 1},
                                       {"F8_E5M2", 1}, {"F8_E8M0", 1}, {"U16", 2}, {"I16", 2},
                                       {"F16", 2},     {"BF16", 2},    {"U32", 4}, {"I32", 4},
                                       {"F32", 4},     {"U64", 8},     {"I64", 8}, {"F64", 8}};

template <typename... Parts>
absl::Status Broken(const fs::path& file, const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(file.string(), parts...));
}

absl::Status ReadAt(const fs::path& file, int64_t offset, void* to, int64_t bytes) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream.seekg(offset).read(static_cast<char*>(to), bytes)) {
    return Broken(file, ": cannot read ", bytes, " bytes at offset ", offset);
  }
  Fingerprint::Add({static_cast<char*>(to), static_cast<size_t>(bytes)});
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadHeader(const fs::path& file, int64_t size) {
  if (size < kLengthBytes) return Broken(file, " is cut off: it has ", size, " bytes");
  uint64_t length = 0;
  RETURN_IF_ERROR(ReadAt(file, 0, &length, kLengthBytes));
  if (length == std::bit_cast<uint64_t>(std::array{'v', 'e', 'r', 's', 'i', 'o', 'n', ' '})) {
    return Broken(file, " is a Git LFS pointer: fetch the weights with `git lfs pull`");
  }
  if (length > kMaxHeaderBytes) {
    return Broken(file, " is not a safetensors file: its header would take ", length, " bytes");
  }
  if (static_cast<int64_t>(length) > size - kLengthBytes) {
    return Broken(file, " is cut off: it has ", size, " bytes, and its header takes ", length);
  }
  std::string header(length, '\0');
  RETURN_IF_ERROR(ReadAt(file, kLengthBytes, header.data(), std::ssize(header)));
  return header;
}

// Leaves `name` and `file` to the caller.
absl::StatusOr<StoredTensor> ParseEntry(const Json& entry, int64_t data_start) {
  StoredTensor tensor;
  ASSIGN_OR_RETURN(tensor.dtype, entry["dtype"].String());
  const auto* type = std::ranges::find(kStoredTypes, tensor.dtype, &StoredType::name);
  if (type == std::end(kStoredTypes)) return entry["dtype"].Refuse("that type is unknown");

  tensor.bytes = type->bytes;
  ASSIGN_OR_RETURN(const std::vector<Json> shape, entry["shape"].Items());
  for (const Json& item : shape) {
    ASSIGN_OR_RETURN(const int64_t extent, item.Int(0, INT64_MAX));
    if (__builtin_mul_overflow(tensor.bytes, extent, &tensor.bytes)) {
      return entry["shape"].Refuse("no file is that large");
    }
    tensor.shape.push_back(extent);
  }

  ASSIGN_OR_RETURN(const std::vector<Json> offsets, entry["data_offsets"].Items());
  if (offsets.size() != 2) return entry["data_offsets"].Refuse("must be a start and an end");
  ASSIGN_OR_RETURN(const int64_t start, offsets[0].Int(0, INT64_MAX - data_start));
  ASSIGN_OR_RETURN(const int64_t end, offsets[1].Int(0, INT64_MAX - data_start));
  if (end - start != tensor.bytes) {
    return entry["data_offsets"].Refuse(
        absl::StrCat("its shape and dtype take ", tensor.bytes, " bytes"));
  }
  tensor.offset = data_start + start;
  return tensor;
}

// The format allows no gap, no overlap and nothing after the last tensor.
absl::Status CheckCoverage(const fs::path& file, const TensorIndex& tensors, int64_t data_start,
                           int64_t size) {
  std::vector<const StoredTensor*> in_order;
  for (const auto& [name, tensor] : tensors) in_order.push_back(&tensor);
  std::ranges::sort(in_order, {}, [](const auto* t) { return std::pair(t->offset, t->bytes); });
  int64_t end = data_start;
  for (const StoredTensor* tensor : in_order) {
    if (tensor->offset != end) {
      return Broken(file, ": ", tensor->name, " starts at offset ", tensor->offset - data_start,
                    ", but the data before it ends at ", end - data_start);
    }
    end += tensor->bytes;
  }
  if (end == size) return absl::OkStatus();
  return Broken(file, end > size ? " is cut off" : " is too long", ": it has ", size,
                " bytes, and its header describes ", end);
}

absl::StatusOr<TensorIndex> IndexFile(const fs::path& file) {
  ASSIGN_OR_RETURN(const int64_t size, FileSize(file));
  ASSIGN_OR_RETURN(const std::string text, ReadHeader(file, size));
  ASSIGN_OR_RETURN(const Json header, Json::Parse(text, file));
  ASSIGN_OR_RETURN(const auto entries, header.Members());
  const int64_t data_start = kLengthBytes + std::ssize(text);
  TensorIndex tensors;
  for (const auto& [name, entry] : entries) {
    if (name == "__metadata__") continue;
    ASSIGN_OR_RETURN(StoredTensor tensor, ParseEntry(entry, data_start));
    tensor.name = name;
    tensor.file = file;
    tensors.emplace(name, std::move(tensor));
  }
  RETURN_IF_ERROR(CheckCoverage(file, tensors, data_start, size));
  return tensors;
}

absl::StatusOr<TensorIndex> IndexShards(const fs::path& index_file) {
  ASSIGN_OR_RETURN(const Json index, Json::ReadObject(index_file));
  ASSIGN_OR_RETURN(const auto weight_map, index["weight_map"].Members());
  std::map<std::string, TensorIndex> shards;
  TensorIndex tensors;
  for (const auto& [name, entry] : weight_map) {
    ASSIGN_OR_RETURN(const std::string shard, entry.String());
    if (fs::path(shard).has_parent_path()) return entry.Refuse("must be a file in the same folder");
    if (!shards.contains(shard)) {
      ASSIGN_OR_RETURN(shards[shard], IndexFile(index_file.parent_path() / shard));
    }
    auto found = shards[shard].extract(name);
    if (!found) return entry.Refuse("that file has no such tensor");
    tensors.insert(std::move(found));
  }
  return tensors;
}

}  // namespace

absl::StatusOr<TensorIndex> IndexTensors(const fs::path& folder, const std::string& name) {
  if (!name.empty()) {
    return name.ends_with(".index.json") ? IndexShards(folder / name) : IndexFile(folder / name);
  }
  if (const fs::path file = folder / "model.safetensors"; Exists(file)) return IndexFile(file);
  if (const fs::path file = folder / "model.safetensors.index.json"; Exists(file)) {
    return IndexShards(file);
  }
  return Broken(folder, " has neither model.safetensors nor model.safetensors.index.json",
                Exists(folder / "pytorch_model.bin")
                    ? ": convert pytorch_model.bin with transformers' save_pretrained"
                    : "");
}

absl::Status ReadTensor(const StoredTensor& tensor, int64_t first, std::span<float> values) {
  if (tensor.dtype != "F32" && tensor.dtype != "F16" && tensor.dtype != "BF16") {
    return Broken(tensor.file, ": ", tensor.name, " is ", tensor.dtype,
                  ", but weights must be F32, F16 or BF16");
  }
  if (tensor.dtype == "F32") {
    return ReadAt(tensor.file, tensor.offset + first * 4, values.data(), values.size_bytes());
  }
  std::vector<uint16_t> stored(values.size());
  RETURN_IF_ERROR(
      ReadAt(tensor.file, tensor.offset + first * 2, stored.data(), std::ssize(stored) * 2));
  kernels::ToFloat(tensor.dtype == "F16" ? DType::kF16 : DType::kBF16, stored.data(), values.data(),
                   std::ssize(values));
  return absl::OkStatus();
}

absl::Status ReadBytes(const StoredTensor& tensor, int64_t first, std::span<uint8_t> bytes) {
  return ReadAt(tensor.file, tensor.offset + first, bytes.data(), std::ssize(bytes));
}

}  // namespace ringattn::encoder
