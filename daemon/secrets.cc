#include "daemon/secrets.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "base/status_macros.h"
#include "base/unicode.h"

namespace ringattn::daemon {
namespace {

absl::Status BadFile(const std::string& flag, const std::string& path, const char* fault) {
  return absl::InvalidArgumentError(absl::StrCat(flag, " is '", path, "', which ", fault));
}

absl::StatusOr<std::string> ReadFile(const std::string& flag, const std::string& path) {
  constexpr size_t kMaxBytes = 4 << 20;
  std::ifstream file(path, std::ios::binary);
  std::string text;
  for (char piece[4096]; file && text.size() < kMaxBytes;) {
    file.read(piece, sizeof piece);
    text.append(piece, file.gcount());
  }
  if (!file.is_open() || file.bad()) return BadFile(flag, path, "cannot be read");
  if (!file.eof()) return BadFile(flag, path, "is larger than 4 MiB");
  ASSIGN_OR_RETURN(text, ToUtf8(std::move(text), absl::StrCat(flag, " ", path)));
  std::erase(text, '\r');
  return text;
}

// A pipe, like a shell's <(command), can be read only once, so its text is kept for later calls.
absl::StatusOr<std::string> ReadAscii(const std::string& flag, const std::string& path) {
  std::error_code absent;
  if (!std::filesystem::is_fifo(path, absent)) return ReadFile(flag, path);
  static auto* mutex = new absl::Mutex;
  static auto* pipes = new std::map<std::string, absl::StatusOr<std::string>>;
  const absl::MutexLock lock(mutex);
  if (!pipes->contains(path)) pipes->emplace(path, ReadFile(flag, path));
  return pipes->at(path);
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

bool SameSecret(const std::string& a, const std::string& b) {
  if (a.size() != b.size()) return false;
  volatile int difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference = difference | (a[i] ^ b[i]);
  return difference == 0;
}

bool BearsToken(const std::string& header, const std::string& token) {
  if (token.empty()) return true;
  const std::string scheme = "Bearer ";
  return absl::StartsWithIgnoreCase(header, scheme) &&
         SameSecret(header.substr(scheme.size()), token);
}

}  // namespace ringattn::daemon
