// Reads DLPack's description of a tensor, and refuses one that a plan would overrun.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/capabilities.h"

namespace ringattn::binding {

struct RowShape {
  DType dtype;
  int64_t rows;  // All dimensions before those of a row, together.
  int heads;
  int size;  // 0: a row has no such dimension.
};

absl::StatusOr<Rows> ToRows(const char* name, const DLTensor* tensor, const RowShape& shape,
                            const kernels::DeviceInfo& device);

// The first address in a flat `tensor` that is a multiple of `alignment`, with `bytes` after it.
absl::StatusOr<std::byte*> ToBytes(const char* name, const DLTensor* tensor, int64_t bytes,
                                   int64_t alignment, const kernels::DeviceInfo& device);

}  // namespace ringattn::binding
