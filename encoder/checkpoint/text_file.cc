#include "encoder/checkpoint/text_file.h"

#include <iconv.h>

#include <fstream>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "encoder/checkpoint/fingerprint.h"

namespace ringattn::encoder {
namespace {

constexpr int64_t kMaxTextBytes = 256 << 20;  // The largest tokenizers take about 35 MB.

// iconv's name for the kind of UTF-16 that `bytes` is in, or null.
const char* DetectUtf16(const std::string& bytes) {
  if (bytes.size() < 2) return nullptr;
  if (bytes.starts_with("\xFF\xFE") || (bytes[0] != 0 && bytes[1] == 0)) return "UTF-16LE";
  if (bytes.starts_with("\xFE\xFF") || (bytes[0] == 0 && bytes[1] != 0)) return "UTF-16BE";
  return nullptr;
}

bool ConvertToUtf8(const char* encoding, std::string& text) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1) return false;
  std::string utf8(text.size() * 2, '\0');
  char* from = text.data();
  char* to = utf8.data();
  size_t unread = text.size();
  size_t room = utf8.size();
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  utf8.resize(utf8.size() - room);
  text = std::move(utf8);
  return unread == 0;
}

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
  if (const char* encoding = DetectUtf16(text); encoding && !ConvertToUtf8(encoding, text)) {
    return absl::InvalidArgumentError(absl::StrCat(path.string(), " is not valid ", encoding));
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  Fingerprint::Add(text);
  return text;
}

}  // namespace ringattn::encoder
