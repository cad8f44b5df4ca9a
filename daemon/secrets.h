// Tokens and certificates, read from files so that they stay out of the process list.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace ringattn::daemon {

// The ASCII text of the file that `flag` names, whether it was saved as UTF-8 or UTF-16, without
// carriage returns. Empty if `path` is.
absl::StatusOr<std::string> ReadPem(const std::string& flag, const std::string& path);

// The same, for a file that holds one word.
absl::StatusOr<std::string> ReadToken(const std::string& flag, const std::string& path);

// It takes the same time wherever the two differ.
bool SameSecret(const std::string& a, const std::string& b);

// Whether an Authorization header bears `token`, or that is empty.
bool BearsToken(const std::string& header, const std::string& token);

}  // namespace ringattn::daemon
