// The status of bad input.
#pragma once

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace ringattn {

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

}  // namespace ringattn
