// Reads text files however an editor saved them.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace ringattn::encoder {

// Whether anything is at `path`. A dangling link counts, so that reading it is an error.
bool Exists(const std::filesystem::path& path);

// The size of a regular file, or INVALID_ARGUMENT with its path.
absl::StatusOr<int64_t> FileSize(const std::filesystem::path& path);

// The file as UTF-8 without a byte order mark. base/unicode.h says what it may be saved as.
absl::StatusOr<std::string> ReadText(const std::filesystem::path& path);

}  // namespace ringattn::encoder
