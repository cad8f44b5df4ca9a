// A model as data: the sizes of its parts, and the names of their weights.
//
// One loader (weights.h) and one forward pass (pass.h) serve every description. A family is a
// function from config.json to a description, and a line in the table in architecture.cc.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "encoder/checkpoint/json.h"
#include "encoder/rotary.h"
#include "kernels/encoder/ops.h"
#include "ringattn/spec.h"

namespace ringattn::encoder {

// Far above any real model, and low enough that no product of sizes overflows.
inline constexpr int64_t kMaxWidth = 1 << 18;
inline constexpr int64_t kMaxTableRows = 1 << 28;
inline constexpr int64_t kMaxLayers = 1 << 10;

// Every name here is that of a module, whose tensors are NAME.weight and NAME.bias.
struct TableSpec {
  std::string name;
  int64_t rows = 0;
  std::string alias;  // A tied table is saved under only one of its names.
};

// Projections of one input, which are stacked so that they run as one product.
struct LinearSpec {
  struct Part {
    std::string name;
    int outputs = 0;
  };
  std::vector<Part> parts;
  int inputs = 0;
  bool bias = true;

  int outputs() const;
};

// A norm follows the embeddings and each addition to the residual stream, and feeds the next
// product. So in a pre-norm model, a layer's last norm is the one that the checkpoint lists first
// in the next layer.
struct NormSpec {
  std::string name;
  float epsilon = 0;
  kernels::NormKind kind = kernels::NormKind::kLayer;
  bool bias = true;
  bool replaces_stream = true;  // As in a post-norm model, and at the end of every model.
};

// RMSNorm over each head of Q and of K.
struct HeadNormSpec {
  std::string query;
  std::string key;
  float epsilon = 0;
};

// x = attention_norm(stream += attention_out(attention(rotate(head_norm(qkv(x))))))
// x = feed_forward_norm(stream += down(activation(up(x))))
struct LayerSpec {
  int kind = 0;  // In Architecture::kinds.
  LinearSpec qkv;
  std::optional<HeadNormSpec> head_norm;  // Only with rotary positions.
  LinearSpec attention_out;
  NormSpec attention_norm;
  LinearSpec up;
  kernels::Activation activation = kernels::Activation::kGelu;
  bool gated = false;  // The first half of `up` is activated, and multiplies the second.
  LinearSpec down;
  NormSpec feed_forward_norm;
};

// What the layers that attend alike share.
struct AttentionKind {
  AttentionSpec attention;  // `kv_heads` is set. A pass adds the type, lengths and bias table.
  std::optional<RotarySpec> rotary;
};

struct Architecture {
  std::string name;  // config.json's model_type.
  int width = 0;
  int64_t max_tokens = kMaxLength;  // config.json's limit.
  DType half_dtype = DType::kF16;   // The 16-bit type that suits the checkpoint.

  TableSpec words;
  std::optional<TableSpec> positions;  // With this table, nothing can raise `max_tokens`.
  // RoBERTa's positions count the other tokens from padding_id + 1, and are padding_id for this.
  std::optional<int32_t> padding_id;
  std::optional<TableSpec> token_types;  // Every token has type 0.
  NormSpec embedding_norm;

  std::optional<TableSpec> relative_bias;  // [buckets, heads], for every layer.
  std::vector<AttentionKind> kinds;        // Each is used. They have the same heads.
  std::vector<LayerSpec> layers;
};

// Refuses a model type or a setting that no family takes, by name.
absl::StatusOr<Architecture> DescribeArchitecture(const Json& config);

}  // namespace ringattn::encoder
