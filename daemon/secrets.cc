#include "daemon/secrets.h"

#include <algorithm>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/unicode.h"

namespace ringattn::daemon {
namespace {

absl::Status BadFile(const std::string& flag, const std::string& path, const char* fault) {
  return absl::InvalidArgumentError(absl::StrCat(flag, " is '", path, "', which ", fault));
}

absl::StatusOr<std::string> ReadAscii(const std::string& flag, const std::string& path) {
  constexpr size_t kMaxBytes = 4 << 20;
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxBytes, '\0');
  file.read(text.data(), kMaxBytes);
  if (!file.is_open() || file.bad()) return BadFile(flag, path, "cannot be read");
  if (!file.eof()) return BadFile(flag, path, "is larger than 4 MiB");
  text.resize(file.gcount());
  ASSIGN_OR_RETURN(text, ToUtf8(std::move(text), absl::StrCat(flag, " ", path)));
  std::erase(text, '\r');
  return text;
}

}  // namespace

absl::StatusOr<std::string> ReadPem(const std::string& flag, const std::string& path) {
  if (path.empty()) return "";
  ASSIGN_OR_RETURN(std::string text, ReadAscii(flag, path));
  if (!absl::StrContains(text, "-----BEGIN ")) return BadFile(flag, path, "is not in PEM format");
  return text;
}

absl::StatusOr<std::string> ReadToken(const std::string& flag, const std::string& path) {
  if (path.empty()) return "";
  ASSIGN_OR_RETURN(std::string text, ReadAscii(flag, path));
  absl::StripAsciiWhitespace(&text);
  if (text.empty() || text.size() > 4096 || !std::ranges::all_of(text, absl::ascii_isgraph)) {
    return BadFile(flag, path, "must hold one word of 1 to 4096 printable ASCII characters");
  }
  return text;
}

bool BearsToken(const std::string& header, const std::string& token) {
  if (token.empty()) return true;
  const std::string scheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase(header, scheme)) return false;
  const std::string given = header.substr(scheme.size());
  if (token.size() != given.size()) return false;
  volatile int difference = 0;
  for (size_t i = 0; i < token.size(); ++i) difference = difference | (token[i] ^ given[i]);
  return difference == 0;
}

}  // namespace ringattn::daemon
