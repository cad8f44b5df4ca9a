// Where the bytes of a v1::TensorRows lie. Pure.
#pragma once

#include <cstdint>
#include <functional>

#include "absl/status/status.h"
#include "ringattn/v1/ringattn.pb.h"

namespace ringattn::link {

// Evenly spaced pieces of a tensor. Bytes that touch are one piece.
struct Block {
  int64_t offset = 0;
  int64_t pieces = 0;
  int64_t piece_bytes = 0;
  int64_t stride = 0;

  int64_t bytes() const { return pieces * piece_bytes; }
};

// Whether the rows all lie within a tensor of `bytes`. It takes any values, and the next one does
// not.
bool FitsIn(const v1::TensorRows& rows, int64_t bytes);

// Visits the rows in order. A block has at most `limit` bytes, unless one spaced row has more.
absl::Status ForEachBlock(const v1::TensorRows& rows, int64_t limit,
                          const std::function<absl::Status(const Block&)>& visit);

}  // namespace ringattn::link
