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

// The first address in `tensor` that is aligned as a LentMemory must be, with `bytes` after it.
inline constexpr int64_t kWorkspaceAlignment = 256;
absl::StatusOr<std::byte*> ToWorkspace(const DLTensor* tensor, int64_t bytes,
                                       const kernels::DeviceInfo& device);

}  // namespace ringattn::binding
