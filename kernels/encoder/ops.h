// The arithmetic of an encoder other than attention, on one device.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "kernels/capabilities.h"
#include "kernels/device.h"
#include "ringattn/types.h"

namespace ringattn::kernels {

// out[r] = words[ids[r]] + positions[position_ids[r]] + types[type_ids[r]]
struct EmbedArgs {
  int64_t rows = 0;
  int width = 0;
  const int32_t* ids = nullptr;
  const int32_t* position_ids = nullptr;
  const int32_t* type_ids = nullptr;  // If null, all are 0.
  const void* words = nullptr;
  const void* positions = nullptr;  // May be null.
  const void* types = nullptr;      // May be null.
  void* out = nullptr;
};

enum class Activation { kGelu, kGeluTanh, kRelu, kSilu };

// out = activation(in * transpose(weight) + bias)
struct LinearArgs {
  int64_t rows = 0;
  int inputs = 0;
  int outputs = 0;
  const void* in = nullptr;
  const void* weight = nullptr;  // [outputs, inputs]
  const void* bias = nullptr;    // [outputs], or null.
  void* out = nullptr;
  std::optional<Activation>
      activation;  // In bf16, a GPU may use GELU's tanh form for the exact one.
};

enum class NormKind { kLayer, kRms };

// sum = in + residual, and out = norm(sum) * weight + bias. Each output may be either input.
struct NormArgs {
  int64_t rows = 0;
  int width = 0;
  NormKind kind = NormKind::kLayer;
  float epsilon = 0;
  const void* in = nullptr;
  const void* residual = nullptr;  // May be null, and then `sum` is not written.
  const void* weight = nullptr;
  const void* bias = nullptr;  // May be null.
  void* sum = nullptr;         // May be null.
  void* out = nullptr;
};

// out = activation(the first half of each row of `in`) * the second half
struct GateArgs {
  int64_t rows = 0;
  int width = 0;  // Of `out`.
  Activation activation = Activation::kSilu;
  const void* in = nullptr;
  void* out = nullptr;
};

// out[r] = amplitude * the cosines and then the sines of positions[r] * frequencies. The product is
// in fp32, as in the models' training. These two pointers need no alignment.
struct AngleArgs {
  int64_t rows = 0;
  int pairs = 0;
  float amplitude = 1;
  const int32_t* positions = nullptr;
  float* out = nullptr;  // [rows, 2 * pairs]
  std::array<float, kMaxHeadSize / 2> frequencies = {};
};

// Applies an optional RMSNorm to each head of Q and K, and then turns the pair of values i and
// i + head_size / 2 by the row's angle i. V stays as it is.
struct RotateArgs {
  int64_t rows = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;                   // Even.
  const float* angles = nullptr;       // From FillAngles.
  const void* norm_weights = nullptr;  // [2, head_size] for Q and K, or null.
  float epsilon = 0;
  void* qkv = nullptr;  // [rows, heads + 2 * kv_heads, head_size]
};

struct RowRange {
  int64_t first = 0;
  int64_t count = 0;
  int64_t weight = 0;  // Of the first row in a weighted sum. Each row weighs 1 more than the last.
};

enum class Reduction { kSum, kWeightedSum, kMax };  // The maximum keeps a NaN.

// out[i] = the reduction of the rows of `in` that ranges[i] names, first to last. None is empty.
struct ReduceArgs {
  int64_t count = 0;
  int width = 0;
  Reduction reduction = Reduction::kSum;
  const RowRange* ranges = nullptr;
  const void* in = nullptr;
  float* out = nullptr;
};

// All pointers are to device memory. Tensors are dense, row-major and of the type given to Create.
// They start at a multiple of 256 bytes, and may be empty. Arithmetic is in fp32 whatever the type,
// and the same call always gives the same bits.
class EncoderOps {
 public:
  static absl::StatusOr<std::unique_ptr<EncoderOps>> Create(Device& device, DType dtype);
  virtual ~EncoderOps() = default;

  virtual absl::Status Embed(const EmbedArgs& args) = 0;
  virtual absl::Status Linear(const LinearArgs& args) = 0;
  virtual absl::Status Norm(const NormArgs& args) = 0;
  virtual absl::Status Gate(const GateArgs& args) = 0;
  virtual absl::Status FillAngles(const AngleArgs& args) = 0;
  virtual absl::Status Rotate(const RotateArgs& args) = 0;
  virtual absl::Status ReduceRows(const ReduceArgs& args) = 0;
};

}  // namespace ringattn::kernels
