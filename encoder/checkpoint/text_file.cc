#include "encoder/checkpoint/text_file.h"

#include <fstream>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/unicode.h"
#include "encoder/checkpoint/fingerprint.h"

namespace ringattn::encoder {
namespace {

constexpr int64_t kMaxTextBytes = 256 << 20;  // The largest tokenizers take about 35 MB.

}  // namespace

bool Exists(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

absl::StatusOr<int64_t> FileSize(const std::filesystem::path& path) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (error) return absl::InvalidArgumentError(absl::StrCat(path.string(), ": ", error.message()));
  return static_cast<int64_t>(size);
}

absl::StatusOr<std::string> ReadText(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const int64_t size, FileSize(path));
  if (size > kMaxTextBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat(path.string(), " has ", size, " bytes, and the limit is ", kMaxTextBytes));
  }
  std::string text(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(text.data(), size)) {
    return absl::InvalidArgumentError(absl::StrCat(path.string(), " cannot be read"));
  }
  ASSIGN_OR_RETURN(text, ToUtf8(std::move(text), path.string()));
  Fingerprint::Add(text);
  return text;
}

}  // namespace ringattn::encoder
