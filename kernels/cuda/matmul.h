// Matrix products on cuBLASLt. They accumulate in fp32, and never round fp32 inputs to TF32.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/device.h"

namespace ringattn::kernels::cuda {

// Dense, row-major matrices, each of which starts at a multiple of 256 bytes.
template <typename Pointer>
struct Matrices {
  Pointer data = nullptr;
  int64_t batch_stride = 0;  // Elements from one matrix to the next.
};

enum class Epilogue { kNone, kRelu, kGeluTanh };

// out = epilogue(left * right + bias), for each of `batch` triples.
struct Matmul {
  DType dtype = DType::kF32;
  int32_t batch = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Matrices<const void*> left;   // [rows, depth]
  Matrices<const void*> right;  // [depth, columns], or [columns, depth] if transposed.
  bool right_transposed = false;
  const void* bias = nullptr;  // [columns], or null.
  Matrices<void*> out;         // [rows, columns]
  bool accumulate = false;     // Adds to `out`.
  Epilogue epilogue = Epilogue::kNone;
};

// One of cuBLASLt's kernels, with its settings.
using Algorithm = std::array<uint64_t, 8>;

// Up to `count` that can run the product, the most promising first. Unless `may_split`, each sums
// the whole depth in one run. Only the pointer to the bias is looked at.
absl::StatusOr<std::vector<Algorithm>> AlgorithmsFor(Device& device, const Matmul& matmul,
                                                     int64_t workspace_bytes, int count,
                                                     bool may_split = true);

// Queues the product. `workspace` may be empty, at some cost in speed. Without an `algorithm`, the
// most promising one runs. UNIMPLEMENTED if the given one cannot run these sizes.
absl::Status Multiply(Device& device, const Matmul& matmul, const Buffer& workspace,
                      const Algorithm* algorithm = nullptr);

}  // namespace ringattn::kernels::cuda
