// The tensors of an AttendResult.
#pragma once

#include <cstddef>
#include <string_view>

#include "absl/status/status.h"
#include "ringattn/client.h"

namespace ringattn::client {

absl::Status BadReply(const std::string& what);

size_t BytesOf(const v1::TensorInfo& info);

// Null for one that a later release may add.
Tensor* FindResult(AttendResult& result, std::string_view name);

// Gives the tensors their types and shapes, and memory that nothing has touched.
absl::Status AllocateResults(const v1::ResultHeader& header, AttendResult& result);

}  // namespace ringattn::client
