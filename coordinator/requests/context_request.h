// Validates the requests about a resident context. Pure.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "coordinator/requests/attend_request.h"

namespace ringattn::coordinator {

// As ParseAttend. A context's `shape` is a spec with no queries, and its K and V when full.

absl::StatusOr<internal::ValidSpec> ParseContextShape(const v1::CreateContextRequest& request);

// The job has the new keys and values, and no queries.
absl::StatusOr<AttendJob> ParseContextAppend(const v1::ContextHeader& header,
                                             const internal::ValidSpec& shape, int64_t tokens);

// The job's spec has the context's `tokens` as its keys, which are not among its inputs.
absl::StatusOr<AttendJob> ParseContextAttend(const v1::ContextHeader& header,
                                             const internal::ValidSpec& shape, int64_t tokens);

}  // namespace ringattn::coordinator
