// Assertions on absl::Status and absl::StatusOr.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "base/status_macros.h"

namespace ringattn::test {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Whether `result` failed with `code`, and with `text` in its message.
template <typename Result>
testing::AssertionResult FailsWith(const Result& result, absl::StatusCode code,
                                   const std::string& text = "") {
  const absl::Status status = StatusOf(result);
  if (status.code() == code && status.message().find(text) != absl::string_view::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << status << ", not " << code << " with \"" << text << '"';
}

}  // namespace ringattn::test

#define EXPECT_OK(...) EXPECT_EQ(::ringattn::test::StatusOf(__VA_ARGS__), absl::OkStatus())
#define ASSERT_OK(...) ASSERT_EQ(::ringattn::test::StatusOf(__VA_ARGS__), absl::OkStatus())

#define ASSERT_OK_AND_ASSIGN(target, ...) \
  RINGATTN_ASSERT_OK_AND_ASSIGN(RINGATTN_CONCAT(test_result_, __LINE__), target, __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define RINGATTN_ASSERT_OK_AND_ASSIGN(result, target, ...) \
  auto result = (__VA_ARGS__);                             \
  ASSERT_OK(result);                                       \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define SKIP_WITHOUT_GPU() \
  if (::ringattn::kernels::CountGpus() == 0) GTEST_SKIP() << "needs a GPU, and this host has none"
