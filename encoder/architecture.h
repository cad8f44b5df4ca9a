// A model as data: the sizes of its parts, and the names of their weights.
//
// One loader (weights.h) and one forward pass (pass.h) serve every description. A family is a
// function from config.json to a description, and a line in the table in architecture.cc.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "encoder/checkpoint/json.h"
#include "encoder/encoder.h"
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
  float scale = 1;  // Multiplies what is stored.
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
  float offset = 0;             // Is added to the weights that are stored.
};

// RMSNorm over each head of Q and of K.
struct HeadNormSpec {
  std::string query;
  std::string key;
  float epsilon = 0;
  float offset = 0;  // As NormSpec's.
};

// Gated feed-forward layers, of which a router chooses `active` for each token. All of a model's
// layers with experts have the same sizes.
//
// The router is NAME.gate. The experts are modules NAME.experts.E with three projections each, or
// are stacked in the two tensors NAME.experts.gate_up_proj and NAME.experts.down_proj.
struct ExpertsSpec {
  std::string name;
  std::array<const char*, 3> projections = {};  // The gate, up and down.
  int count = 0;
  int active = 0;
  int inner = 0;
  bool renormalize = false;  // Whether the active ones' probabilities are scaled to add up to 1.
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
  // Where present, these take the outputs of `attention_out` and of `down` before the stream does.
  std::optional<NormSpec> attention_out_norm;
  std::optional<NormSpec> down_norm;
  std::optional<ExpertsSpec> experts;  // In place of `up` and `down`, which are then empty.
};

// What the layers that attend alike share.
struct AttentionKind {
  AttentionSpec attention;  // `kv_heads` is set. A pass adds the type, lengths and bias table.
  std::optional<RotarySpec> rotary;
};

// Another name that checkpoints have for a tensor: `to` in place of `from`. Where the authors' code
// fuses several tensors, this one is that piece of the rows.
struct Alias {
  std::string from;
  std::string to;
  int piece = 0;
  int pieces = 1;
};

// How a family's checkpoints name their tensors, beside the names in its description.
struct Naming {
  std::string prefix;  // What stands before them in a model with a head, such as "bert.".
  std::vector<Alias> aliases;
};

enum class Function { kIdentity, kTanh, kSigmoid, kGelu, kGeluTanh, kRelu, kSilu };

// Scales a vector to length 1.
struct UnitLength {};

// A language model's logit for one token, less that for another.
struct AnswerSpec {
  TableSpec table;
  std::string tied;  // The table that stands in if that one is not stored.
  int64_t yes = 0;
  std::optional<int64_t> no;
};

// One step from a pooled vector to a result: function(operation(x)).
struct StepSpec {
  std::variant<LinearSpec, NormSpec, UnitLength, AnswerSpec> operation;
  Function function = Function::kIdentity;
  std::filesystem::path folder;  // Of a module with weights of its own. Empty for the model's.
};

// From the last hidden states to an embedding or to logits.
struct ReadoutSpec {
  std::vector<Pooling> poolings;  // Their vectors stand end to end.
  std::vector<StepSpec> steps;
  std::optional<int32_t> padding_id;  // The last token is then the last that is not this.
};

// A logit for each of the model's words.
struct LanguageHeadSpec {
  std::string name;
  bool tied = false;  // Whether the embeddings stand in if it is not stored.
  float softcap = 0;  // If above 0, a logit becomes softcap * tanh(logit / softcap).
};

struct Architecture {
  std::string name;  // config.json's model_type.
  Naming naming;
  int width = 0;
  int64_t max_tokens = kMaxLength;  // config.json's limit.
  DType half_dtype = DType::kF16;   // The 16-bit type that suits the checkpoint.

  TableSpec words;
  std::optional<TableSpec> positions;  // With this table, nothing can raise `max_tokens`.
  // RoBERTa's positions count the other tokens from padding_id + 1, and are padding_id for this.
  std::optional<int32_t> padding_id;
  std::optional<TableSpec> token_types;
  NormSpec embedding_norm;

  std::optional<TableSpec> relative_bias;  // [buckets, heads], for every layer.
  std::vector<AttentionKind> kinds;        // Each is used. They have the same heads.
  std::vector<LayerSpec> layers;
  std::optional<LanguageHeadSpec> language_head;
};

// Refuses a model type or a setting that no family takes, by name.
absl::StatusOr<Architecture> DescribeArchitecture(const Json& config);

// The head of the family's class for sequence classification, which gives `labels` logits. Empty
// if it has none that can run.
absl::StatusOr<std::optional<ReadoutSpec>> DescribeHead(const Json& config,
                                                        const Architecture& architecture,
                                                        int labels);

}  // namespace ringattn::encoder
