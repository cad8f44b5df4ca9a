// Early returns for absl::Status and absl::StatusOr.
#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define RETURN_IF_ERROR(expression)                                     \
  do {                                                                  \
    if (absl::Status macro_status = (expression); !macro_status.ok()) { \
      return macro_status;                                              \
    }                                                                   \
  } while (false)

#define ASSIGN_OR_RETURN(target, ...) \
  RINGATTN_ASSIGN_OR_RETURN(RINGATTN_CONCAT(macro_result_, __LINE__), target, __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define RINGATTN_ASSIGN_OR_RETURN(result, target, ...) \
  auto result = (__VA_ARGS__);                         \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define RINGATTN_CONCAT(a, b) RINGATTN_CONCAT_EXPANDED(a, b)
#define RINGATTN_CONCAT_EXPANDED(a, b) a##b
