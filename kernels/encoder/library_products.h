// The encoder's products on cuBLASLt, each with the algorithm that was fastest when it was timed.
#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "kernels/cuda/matmul.h"
#include "kernels/encoder/ops.h"

namespace ringattn::kernels::encoder_cuda {

class LibraryProducts {
 public:
  // If `batch_invariant`, nothing is timed: one algorithm serves every number of rows.
  static absl::StatusOr<LibraryProducts> Create(Device& device, DType dtype, bool batch_invariant);

  // As EncoderOps::Tune. A product that was not tuned takes cuBLASLt's first choice.
  absl::Status Tune(const LinearArgs& args);

  // Applies no gate or rotation, and the activation only if Activates.
  absl::Status Run(const LinearArgs& args);
  bool Activates(const LinearArgs& args) const;

 private:
  // The depth, the columns, whether it has a bias, whether it accumulates, and the epilogue.
  using Kind = std::tuple<int64_t, int64_t, bool, bool, cuda::Epilogue>;
  static Kind KindOf(const cuda::Matmul& matmul);

  LibraryProducts(Device& device, DType dtype, bool batch_invariant, Buffer workspace)
      : device_(&device),
        dtype_(dtype),
        batch_invariant_(batch_invariant),
        workspace_(std::move(workspace)) {}

  cuda::Matmul Describe(const LinearArgs& args) const;
  absl::StatusOr<std::vector<std::byte>> Sample(const cuda::Matmul& matmul,
                                                const cuda::Algorithm& algorithm);
  absl::StatusOr<cuda::Algorithm> Fastest(const cuda::Matmul& matmul);

  Device* device_;
  DType dtype_;
  bool batch_invariant_;
  Buffer workspace_;
  std::map<Kind, std::map<int64_t, cuda::Algorithm>> chosen_;  // By the most rows that each serves.
};

}  // namespace ringattn::kernels::encoder_cuda
