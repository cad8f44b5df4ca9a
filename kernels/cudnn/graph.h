// Attention on a batch of pieces, as one of cuDNN's operation graphs.
#pragma once

#include <array>
#include <compare>
#include <cstdint>

#include "kernels/cudnn/backend.h"
#include "kernels/cudnn/stages.h"

namespace ringattn::kernels::cudnn {

enum class Form {
  kRagged,  // Offsets and lengths on the device say where the pieces lie.
  kRaggedCausal,
  // One piece, of just the most queries and keys, at the start of the tensors. Its loop is shorter.
  kDense,
};

// What sets one of cuDNN's kernels apart. Compiling one takes a second or two.
struct Variant {
  DType dtype = DType::kF16;  // Of Q, K and V.
  DType out_dtype = DType::kF16;
  Form form = Form::kRagged;
  int32_t head_size = 0;
  int32_t v_head_size = 0;

  auto operator<=>(const Variant&) const = default;  // NOLINT(modernize-use-nullptr)
};

// What sets one of its execution plans apart.
struct Shape {
  Variant variant;
  int32_t heads = 0;
  int32_t kv_heads = 0;
  int32_t pieces = 0;
  int32_t most_queries = 0;
  int32_t most_keys = 0;
  RowStrides strides = {};

  auto operator<=>(const Shape&) const = default;  // NOLINT(modernize-use-nullptr)
};

// What one run reads and writes, all on the device.
struct Arguments {
  std::array<const void*, kTensors> tensors = {};
  const Offsets* offsets = nullptr;
  const Lengths* lengths = nullptr;
  void* workspace = nullptr;  // Of kWorkspaceBytes.
  float scale = 1;
};

inline constexpr int64_t kWorkspaceBytes = 640 << 10;

Descriptor BuildGraph(Handle handle, const Shape& shape);

// A variant pack for that graph. `arguments` must outlive it.
Descriptor Bind(const Arguments& arguments, Form form);

}  // namespace ringattn::kernels::cudnn
