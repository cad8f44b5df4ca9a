// The stated limits of one request, and the wording of its errors. docs/api.md lists them.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/invalid.h"
#include "ringattn/v1/ringattn.pb.h"

namespace ringattn::coordinator {

inline constexpr int kMaxRanks = 1024;
inline constexpr int64_t kMaxSequences = int64_t{1} << 18;
inline constexpr int64_t kMaxEncodeTokens = int64_t{1} << 24;
inline constexpr int64_t kMaxSpanTokens = int64_t{1} << 26;
inline constexpr int64_t kMaxTensorBytes = int64_t{1} << 42;
inline constexpr int64_t kMaxBucketValues = int64_t{1} << 22;
inline constexpr int64_t kMaxChunkBytes = int64_t{3} << 20;
inline constexpr double kMaxBenchSeconds = 300;

absl::Status CheckRange(const std::string& field, int64_t value, int64_t low, int64_t high);

// An error names a block as `before`, its tensor's letter, and `after`.
absl::Status CheckSage(const v1::Sage& sage, const char* before, const char* after);

// `ranks` is how many the service has when all are up.
absl::Status CheckExecution(const v1::Execution& execution, int ranks);

// A client's text, short and printable enough for an error.
std::string Quoted(const std::string& text);

}  // namespace ringattn::coordinator
