// The arithmetic of an encoder other than attention, on one device.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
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

enum class NormKind { kLayer, kRms };

// Rows in FP8 (E4M3). A value stands for itself times its row's scale.
struct Fp8Rows {
  void* values = nullptr;
  float* scales = nullptr;  // [rows]
};

// Rounds each row to FP8, with the scale that makes its largest magnitude FP8's.
struct QuantizeArgs {
  int64_t rows = 0;
  int width = 0;
  const void* in = nullptr;
  Fp8Rows out;
};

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
  void* out = nullptr;         // May be null if `quantized` is wanted.
  Fp8Rows quantized;           // If not null, gets `out` as Quantize would give it.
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

// FP8 values that come from a product have a scale for each so many of a row.
inline constexpr int kFp8Block = 128;

// product = in * transpose(weight) + bias, and then at most one of these:
//   out = activation(product)     out = Gate(product)     out = Rotate(product)     out += product
struct LinearArgs {
  int64_t rows = 0;
  int inputs = 0;
  int outputs = 0;
  const void* in = nullptr;
  const void* weight = nullptr;  // [outputs, inputs]
  const void* bias = nullptr;    // [outputs], or null.
  void* out = nullptr;
  // In bf16, a GPU may use GELU's tanh form for the exact one.
  std::optional<Activation> activation;
  // If not null, the activation is a gate. This is room for the product, which may be left unused.
  void* before_gate = nullptr;
  std::optional<RotateArgs> rotate;  // Its `rows` and `qkv` are not read.
  bool accumulate = false;

  // With these, `in` and `weight` are FP8. Only where MultipliesInFp8.
  const float* weight_scales = nullptr;  // [outputs]
  const float* in_scales = nullptr;      // [rows], or if `in_blocks` [inputs / kFp8Block, rows].
  bool in_blocks = false;
  // If not null, the activation's result is FP8 too, in whole blocks: [blocks, rows].
  float* out_scales = nullptr;

  constexpr bool gated() const { return before_gate != nullptr; }
  constexpr bool fp8() const { return weight_scales != nullptr; }
};

struct RowRange {
  int64_t first = 0;
  int64_t count = 0;
  int64_t weight = 0;  // Of the first row in a weighted sum. Each row weighs 1 more than the last.
};

enum class Reduction { kSum, kWeightedSum, kMax };  // The maximum keeps a NaN.

// out[i] = the reduction of the rows of `in` that ranges[i] names. None is empty.
struct ReduceArgs {
  int64_t count = 0;
  int width = 0;
  Reduction reduction = Reduction::kSum;
  const RowRange* ranges = nullptr;
  const void* in = nullptr;
  float* out = nullptr;
};

// Whether a product of these sizes can run in FP8, among tensors of type `dtype`.
bool MultipliesInFp8(const DeviceInfo& device, DType dtype, int inputs, int outputs);

// All pointers are to device memory. Tensors are dense, row-major and of the type given to Create.
// They start at a multiple of 256 bytes, and may be empty. Arithmetic is in fp32 whatever the type,
// and the same call always gives the same bits.
class EncoderOps {
 public:
  // If `batch_invariant`, a row's bits depend neither on the other rows nor on its place.
  static absl::StatusOr<std::unique_ptr<EncoderOps>> Create(Device& device, DType dtype,
                                                            bool batch_invariant = false);
  virtual ~EncoderOps() = default;

  // Finds the fastest way to run products like this one, for any number of rows. It may take a
  // while and borrow memory, so it belongs where a model is loaded. `in` and `out` are not read.
  virtual absl::Status Tune(const LinearArgs& /*args*/) { return absl::OkStatus(); }

  virtual absl::Status Embed(const EmbedArgs& args) = 0;
  virtual absl::Status Linear(const LinearArgs& args) = 0;
  virtual absl::Status Norm(const NormArgs& args) = 0;
  virtual absl::Status Quantize(const QuantizeArgs& args) = 0;
  virtual absl::Status Gate(const GateArgs& args) = 0;
  virtual absl::Status FillAngles(const AngleArgs& args) = 0;
  virtual absl::Status Rotate(const RotateArgs& args) = 0;
  virtual absl::Status ReduceRows(const ReduceArgs& args) = 0;

 protected:
  // Linear, for a back end whose product has no gate or rotation of its own.
  absl::Status LinearInSteps(LinearArgs args,
                             absl::FunctionRef<absl::Status(const LinearArgs&)> multiply);
};

}  // namespace ringattn::kernels
