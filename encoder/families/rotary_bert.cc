// Nomic BERT and GTE: post-norm encoders with rotary positions and a gated feed-forward layer.
//
// Both were published with code of their own, whose fields and tensor names most checkpoints still
// have. The descriptions use transformers' names, and take the authors' as aliases.
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "encoder/families/families.h"
#include "kernels/capabilities.h"

namespace ringattn::encoder {
namespace {

struct Dialect {
  Sizes sizes;
  int types = 0;  // By default.
  Json epsilon;
  Json theta;
  double default_theta = 0;
  kernels::Activation activation = kernels::Activation::kGelu;
  bool attention_bias = false;
  bool up_bias = false;
  bool down_bias = false;
};

absl::StatusOr<Architecture> Describe(const Json& config, const Dialect& dialect) {
  const Sizes& sizes = dialect.sizes;
  ASSIGN_OR_RETURN(const float epsilon, ParseEpsilon(dialect.epsilon, 1e-12));
  AttentionKind kind;
  ASSIGN_OR_RETURN(kind.attention, SplitIntoHeads(config, sizes));
  int& head_size = kind.attention.head_size;
  ASSIGN_OR_RETURN(head_size, config["head_dim"].IntOr(head_size, 1, kernels::kMaxHeadSize));
  ASSIGN_OR_RETURN(kind.rotary, ParseRotary(config, {dialect.theta, dialect.default_theta,
                                                     head_size, sizes.positions}));
  const int width = sizes.width;
  const int heads = sizes.heads * head_size;
  Architecture model = {.width = width,
                        .max_tokens = sizes.positions,
                        .words = {"embeddings.word_embeddings", sizes.words},
                        .embedding_norm = {"embeddings.LayerNorm", epsilon},
                        .kinds = {kind}};
  ASSIGN_OR_RETURN(const int64_t types,
                   config["type_vocab_size"].IntOr(dialect.types, 0, kMaxTableRows));
  if (types > 0) model.token_types = TableSpec{"embeddings.token_type_embeddings", types};
  for (int i = 0; i < sizes.layers; ++i) {
    const std::string layer = absl::StrCat("layers.", i, ".");
    const std::string attn = layer + "self_attn.";
    const std::string mlp = layer + "mlp.";
    model.layers.push_back({
        .qkv = {{{attn + "q_proj", heads}, {attn + "k_proj", heads}, {attn + "v_proj", heads}},
                width,
                dialect.attention_bias},
        .attention_out = {{{attn + "o_proj", width}}, heads, dialect.attention_bias},
        .attention_norm = {layer + "post_attention_layernorm", epsilon},
        .up = {{{mlp + "gate_proj", sizes.inner}, {mlp + "up_proj", sizes.inner}},
               width,
               dialect.up_bias},
        .activation = dialect.activation,
        .gated = true,
        .down = {{{mlp + "down_proj", width}}, sizes.inner, dialect.down_bias},
        .feed_forward_norm = {layer + "post_mlp_layernorm", epsilon},
    });
  }
  return model;
}

void AddFusedQkv(const char* name, std::vector<Alias>& aliases) {
  int piece = 0;
  for (const char* part : {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}) {
    aliases.push_back({part, name, piece++, 3});
  }
}

absl::StatusOr<kernels::Activation> ParseNomicActivation(const Json& config) {
  constexpr Named<const char*> kGated[] = {{"swiglu", "silu"}, {"geglu", "gelu"}};
  const Json field = config["activation_function"];
  ASSIGN_OR_RETURN(const std::string gated, field.StringOr("swiglu"));
  ASSIGN_OR_RETURN(const char* name, LookUp(field, gated, "activations", kGated));
  ASSIGN_OR_RETURN(const auto activation, ParseActivation(config["hidden_act"], name));
  if (!field.present() || activation == *ActivationNamed(field, name)) return activation;
  return field.Refuse("hidden_act names another activation");
}

// The authors' way to ask for dynamic scaling.
absl::Status ParseNomicScaling(const Json& config, RotarySpec& rotary) {
  const Json factor = config["rotary_scaling_factor"];
  if (!factor.truthy()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const double asked, factor.Number());
  if (config["rope_parameters"].truthy() || config["rope_scaling"].truthy()) {
    if (rotary.dynamic_from != INT64_MAX && rotary.dynamic_factor == asked) return absl::OkStatus();
    return factor.Refuse("rope_parameters does not have dynamic scaling by that factor");
  }
  if (asked < 1 || asked > 1e6) return factor.Refuse("must be from 1 to 1e6");
  rotary.dynamic_factor = asked;
  ASSIGN_OR_RETURN(rotary.dynamic_from, config["max_trained_positions"].IntOr(2048, 1, INT32_MAX));
  return absl::OkStatus();
}

absl::StatusOr<Architecture> DescribeGteWith(const Json& config, const Sizes& defaults,
                                             double default_theta) {
  RETURN_IF_ERROR(config["position_embedding_type"].Require(R"("rope")"));
  RETURN_IF_ERROR(config["layer_norm_type"].Require(R"("layer_norm")"));
  RETURN_IF_ERROR(config.RefuseAnyOf({"logn_attention_scale"}));
  Dialect dialect = {.types = 1,
                     .epsilon = config["layer_norm_eps"],
                     .theta = config["rope_theta"],
                     .default_theta = default_theta,
                     .attention_bias = true,
                     .down_bias = true};
  ASSIGN_OR_RETURN(dialect.sizes, ParseSizes(config, defaults));
  ASSIGN_OR_RETURN(dialect.activation, ParseActivation(config["hidden_act"], "gelu"));
  ASSIGN_OR_RETURN(Architecture model, Describe(config, dialect));
  std::vector<Alias>& aliases = model.naming.aliases;
  ASSIGN_OR_RETURN(const bool fused, config["pack_qkv"].BoolOr(true));
  if (fused) AddFusedQkv("attention.qkv_proj", aliases);
  aliases.insert(aliases.end(), {{"layers.", "encoder.layer."},
                                 {"self_attn", "attention"},
                                 {"post_attention_layernorm", "attn_ln"},
                                 {"post_mlp_layernorm", "mlp_ln"},
                                 {"mlp.up_proj", "mlp.up_gate_proj", 0, 2},
                                 {"mlp.gate_proj", "mlp.up_gate_proj", 1, 2}});
  return model;
}

}  // namespace

absl::StatusOr<Architecture> DescribeNomicBert(const Json& config) {
  RETURN_IF_ERROR(config.RefuseAnyOf({"causal", "moe_every_n_layers", "num_heads_kv",
                                      "parallel_block", "prenorm", "rotary_emb_interleaved",
                                      "rotary_emb_scale_base", "rotary_head_dim", "use_rms_norm"}));
  RETURN_IF_ERROR(config["rotary_emb_fraction"].Require("1"));
  const Json base = config["rotary_emb_base"];
  RETURN_IF_ERROR(Either(config["rope_parameters"]["rope_theta"], base).status());
  ASSIGN_OR_RETURN(const Json theta, Either(config["rope_theta"], base));
  ASSIGN_OR_RETURN(const Json epsilon,
                   Either(config["layer_norm_eps"], config["layer_norm_epsilon"]));
  Dialect dialect = {.types = 2, .epsilon = epsilon, .theta = theta, .default_theta = 1e3};
  Sizes defaults = {.words = 30528};
  ASSIGN_OR_RETURN(defaults.positions, config["n_positions"].IntOr(2048, 1, kMaxTableRows));
  ASSIGN_OR_RETURN(dialect.sizes,
                   ParseSizes(config, defaults, {"n_embd", "n_inner", "n_layer", "n_head"}));
  ASSIGN_OR_RETURN(dialect.activation, ParseNomicActivation(config));
  ASSIGN_OR_RETURN(dialect.attention_bias, config["qkv_proj_bias"].BoolOr(false));
  ASSIGN_OR_RETURN(dialect.up_bias, config["mlp_fc1_bias"].BoolOr(false));
  ASSIGN_OR_RETURN(dialect.down_bias, config["mlp_fc2_bias"].BoolOr(false));
  ASSIGN_OR_RETURN(Architecture model, Describe(config, dialect));
  RETURN_IF_ERROR(ParseNomicScaling(config, *model.kinds.front().rotary));
  model.naming.aliases = {{"embeddings.LayerNorm", "emb_ln"},
                          {"layers.", "encoder.layers."},
                          {"self_attn.o_proj", "attn.out_proj"},
                          {"post_attention_layernorm", "norm1"},
                          {"post_mlp_layernorm", "norm2"},
                          {"up_proj", "fc11"},
                          {"gate_proj", "fc12"},
                          {"down_proj", "fc2"}};
  AddFusedQkv("attn.Wqkv", model.naming.aliases);
  return model;
}

absl::StatusOr<Architecture> DescribeGte(const Json& config) {
  return DescribeGteWith(config, {.words = 250048, .positions = 8192}, 16e4);
}

absl::StatusOr<Architecture> DescribeNew(const Json& config) {
  return DescribeGteWith(config, {.words = 30528, .positions = 2048}, 1e4);
}

}  // namespace ringattn::encoder
