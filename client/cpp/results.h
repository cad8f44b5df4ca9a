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

// Under a mask, a NaN or an infinity in K or V can spoil rows that do not see it. If the result may
// have one, this says so in its report. It reads a few rows, which between them see every key.
void NoteNonFinite(const v1::AttentionOptions& options, const v1::Lengths& lengths,
                   AttendResult& result);

}  // namespace ringattn::client
