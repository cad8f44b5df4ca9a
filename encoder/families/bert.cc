// BERT, and the encoders that differ from it in their names and in how they number positions.
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "encoder/families/families.h"

namespace ringattn::encoder {
namespace {

// The modules of a layer, which has its number after `layer`.
struct Names {
  const char* layer;
  const char* query;
  const char* key;
  const char* value;
  const char* attention_out;
  const char* attention_norm;
  const char* up = "intermediate.dense";
  const char* down = "output.dense";
  const char* feed_forward_norm = "output.LayerNorm";
};

absl::StatusOr<Architecture> Describe(const Json& config, const Sizes& sizes, const Names& names,
                                      const Json& activation_field, float epsilon) {
  ASSIGN_OR_RETURN(const auto activation, ParseActivation(activation_field, "gelu"));
  ASSIGN_OR_RETURN(const AttentionSpec attention, SplitIntoHeads(config, sizes));
  const int width = sizes.width;
  Architecture model = {.width = width,
                        .max_tokens = sizes.positions,
                        .words = {"embeddings.word_embeddings", sizes.words},
                        .positions = TableSpec{"embeddings.position_embeddings", sizes.positions},
                        .embedding_norm = {"embeddings.LayerNorm", epsilon},
                        .kinds = {{attention}}};
  // Checkpoints that came from TensorFlow keep its names.
  model.naming.aliases = {{"LayerNorm.weight", "LayerNorm.gamma"},
                          {"LayerNorm.bias", "LayerNorm.beta"}};
  for (int i = 0; i < sizes.layers; ++i) {
    const std::string layer = absl::StrCat(names.layer, i, ".");
    model.layers.push_back({
        .qkv = {{{layer + names.query, width},
                 {layer + names.key, width},
                 {layer + names.value, width}},
                width},
        .attention_out = {{{layer + names.attention_out, width}}, width},
        .attention_norm = {layer + names.attention_norm, epsilon},
        .up = {{{layer + names.up, sizes.inner}}, width},
        .activation = activation,
        .down = {{{layer + names.down, width}}, sizes.inner},
        .feed_forward_norm = {layer + names.feed_forward_norm, epsilon},
    });
  }
  return model;
}

absl::Status SkipPadding(const Json& config, int32_t padding_id, Architecture& model) {
  model.padding_id = padding_id;
  model.max_tokens -= padding_id + 1;
  if (model.max_tokens > 0) return absl::OkStatus();
  return config["max_position_embeddings"].Refuse(
      absl::StrCat("positions start at pad_token_id + 1, which is ", padding_id + 1));
}

// Two linear layers on the first token.
ReadoutSpec Head(const char* dense, Function function, const char* out, int width, int labels) {
  return {{Pooling::kCls},
          {{LinearSpec{{{dense, width}}, width}, function}, {LinearSpec{{{out, labels}}, width}}}};
}

}  // namespace

absl::StatusOr<Architecture> DescribeBert(const Json& config) {
  constexpr Names kNames = {"encoder.layer.",         "attention.self.query",
                            "attention.self.key",     "attention.self.value",
                            "attention.output.dense", "attention.output.LayerNorm"};
  RETURN_IF_ERROR(config["position_embedding_type"].Require(R"("absolute")"));
  ASSIGN_OR_RETURN(const Sizes sizes, ParseSizes(config, {}));
  ASSIGN_OR_RETURN(const float epsilon, ParseEpsilon(config["layer_norm_eps"], 1e-12));
  ASSIGN_OR_RETURN(Architecture model,
                   Describe(config, sizes, kNames, config["hidden_act"], epsilon));
  ASSIGN_OR_RETURN(const int64_t types, config["type_vocab_size"].IntOr(2, 1, kMaxTableRows));
  model.token_types = TableSpec{"embeddings.token_type_embeddings", types};
  ASSIGN_OR_RETURN(const bool decoder, config["is_decoder"].BoolOr(false));
  ASSIGN_OR_RETURN(const bool causal, config["is_causal"].BoolOr(true));
  model.kinds.front().attention.causal = decoder && causal;
  return model;
}

absl::StatusOr<Architecture> DescribeRoberta(const Json& config) {
  ASSIGN_OR_RETURN(Architecture model, DescribeBert(config));
  ASSIGN_OR_RETURN(const int32_t padding_id, config["pad_token_id"].IntOr(1, 0, kMaxTableRows));
  RETURN_IF_ERROR(SkipPadding(config, padding_id, model));
  return model;
}

// RoBERTa's positions, and T5's relative bias. transformers fixes the numbers of both.
absl::StatusOr<Architecture> DescribeMpnet(const Json& config) {
  constexpr Names kNames = {"encoder.layer.",   "attention.attn.q", "attention.attn.k",
                            "attention.attn.v", "attention.attn.o", "attention.LayerNorm"};
  RETURN_IF_ERROR(config["relative_attention_num_buckets"].Require("32"));
  ASSIGN_OR_RETURN(const Sizes sizes, ParseSizes(config, {.words = 30527}));
  ASSIGN_OR_RETURN(const float epsilon, ParseEpsilon(config["layer_norm_eps"], 1e-12));
  ASSIGN_OR_RETURN(Architecture model,
                   Describe(config, sizes, kNames, config["hidden_act"], epsilon));
  RETURN_IF_ERROR(SkipPadding(config, 1, model));
  model.relative_bias = TableSpec{"encoder.relative_attention_bias", 32};
  model.kinds.front().attention.bucketed_bias = BucketedBias{.buckets = 32, .max_distance = 128};
  return model;
}

absl::StatusOr<Architecture> DescribeDistilBert(const Json& config) {
  constexpr Names kNames = {"transformer.layer.", "attention.q_lin",   "attention.k_lin",
                            "attention.v_lin",    "attention.out_lin", "sa_layer_norm",
                            "ffn.lin1",           "ffn.lin2",          "output_layer_norm"};
  ASSIGN_OR_RETURN(const Sizes sizes,
                   ParseSizes(config, {.layers = 6}, {"dim", "hidden_dim", "n_layers", "n_heads"}));
  return Describe(config, sizes, kNames, config["activation"], /*epsilon=*/1e-12F);
}

absl::StatusOr<ReadoutSpec> DescribeBertHead(const Json&, int width, int labels) {
  return Head("pooler.dense", Function::kTanh, "classifier", width, labels);
}

absl::StatusOr<ReadoutSpec> DescribeRobertaHead(const Json&, int width, int labels) {
  return Head("classifier.dense", Function::kTanh, "classifier.out_proj", width, labels);
}

absl::StatusOr<ReadoutSpec> DescribeDistilBertHead(const Json&, int width, int labels) {
  return Head("pre_classifier", Function::kRelu, "classifier", width, labels);
}

}  // namespace ringattn::encoder
