// Refusals that time will cure, and that tell their client when to try again.
#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"

namespace ringattn::coordinator {

// gRPC's own trailer for it.
inline constexpr char kRetryDelayKey[] = "grpc-retry-pushback-ms";

inline absl::Status TryAgainLater(absl::string_view message,
                                  absl::Duration delay = absl::Milliseconds(100)) {
  absl::Status status = absl::ResourceExhaustedError(message);
  status.SetPayload(kRetryDelayKey, absl::Cord(absl::StrCat(absl::ToInt64Milliseconds(delay))));
  return status;
}

inline std::optional<std::string> RetryDelayMs(const absl::Status& status) {
  const auto payload = status.GetPayload(kRetryDelayKey);
  if (!payload) return std::nullopt;
  return static_cast<std::string>(*payload);
}

}  // namespace ringattn::coordinator
