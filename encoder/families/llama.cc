// Llama, and the decoders that differ from it in their biases, windows and norms.
#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "encoder/families/families.h"
#include "kernels/capabilities.h"

namespace ringattn::encoder {
namespace {

struct Dialect {
  Sizes defaults;
  int kv_heads = 0;   // By default. 0: as many as the query heads.
  int head_size = 0;  // By default. 0: an equal share of the width.
  const char* activation_field = "hidden_act";
  const char* activation = "silu";
  bool qkv_bias = false;
  bool out_bias = false;
  bool feed_forward_bias = false;
  bool head_norm = false;
  int64_t window = 0;  // 0: none.
  int64_t first_sliding_layer = 0;
  bool slides_everywhere = false;  // If it has a window, whatever layer_types says.
  double epsilon = 1e-6;           // These three are defaults.
  double theta = 1e4;
  bool tied = false;
};

absl::StatusOr<AttentionSpec> DescribeAttention(const Json& config, const Sizes& sizes,
                                                const Dialect& dialect) {
  AttentionSpec attention = {.heads = sizes.heads};
  if (config["head_dim"].present() || dialect.head_size > 0) {
    ASSIGN_OR_RETURN(attention.head_size,
                     config["head_dim"].IntOr(dialect.head_size, 1, kernels::kMaxHeadSize));
  } else {
    ASSIGN_OR_RETURN(attention, SplitIntoHeads(config, sizes));
  }
  const Json kv_heads = config["num_key_value_heads"];
  const int fallback = dialect.kv_heads == 0 || kv_heads.is_null() ? sizes.heads : dialect.kv_heads;
  ASSIGN_OR_RETURN(attention.kv_heads, kv_heads.IntOr(fallback, 1, kMaxHeads));
  if (sizes.heads % attention.kv_heads != 0) {
    return kv_heads.Refuse(absl::StrCat("must divide num_attention_heads, ", sizes.heads));
  }
  ASSIGN_OR_RETURN(const bool both_ways, config["use_bidirectional_attention"].BoolOr(false));
  ASSIGN_OR_RETURN(const bool causal, config["is_causal"].BoolOr(true));
  attention.causal = causal && !both_ways;
  return attention;
}

// A causal window counts the query's own token, and a two-sided one does not.
Window WindowOf(const AttentionSpec& attention, int64_t size) {
  return attention.causal ? Window{size - 1, 0} : Window{size, size};
}

// All but the kinds of attention.
absl::StatusOr<Architecture> DescribeLayers(const Json& config, const Dialect& dialect,
                                            const Sizes& sizes, const AttentionSpec& attention) {
  ASSIGN_OR_RETURN(const auto activation,
                   ParseActivation(config[dialect.activation_field], dialect.activation));
  ASSIGN_OR_RETURN(const float epsilon, ParseEpsilon(config["rms_norm_eps"], dialect.epsilon));
  ASSIGN_OR_RETURN(const bool tied, config["tie_word_embeddings"].BoolOr(dialect.tied));
  const auto norm = [&](const std::string& name) {
    return NormSpec{name, epsilon, kernels::NormKind::kRms, false, /*replaces_stream=*/false};
  };
  const auto input_norm = [&](int i) {
    return norm(i == sizes.layers ? "norm" : absl::StrCat("layers.", i, ".input_layernorm"));
  };

  const int width = sizes.width;
  const int queries = attention.heads * attention.head_size;
  const int keys = attention.kv_heads * attention.head_size;
  Architecture model = {.width = width,
                        .max_tokens = sizes.positions,
                        .half_dtype = DType::kBF16,
                        .words = {"embed_tokens", sizes.words},
                        .embedding_norm = input_norm(0),
                        .language_head = LanguageHeadSpec{"lm_head", tied}};
  for (int i = 0; i < sizes.layers; ++i) {
    const std::string layer = absl::StrCat("layers.", i, ".");
    const std::string attn = layer + "self_attn.";
    const std::string mlp = layer + "mlp.";
    model.layers.push_back({
        .qkv = {{{attn + "q_proj", queries}, {attn + "k_proj", keys}, {attn + "v_proj", keys}},
                width,
                dialect.qkv_bias},
        .attention_out = {{{attn + "o_proj", width}}, queries, dialect.out_bias},
        .attention_norm = norm(layer + "post_attention_layernorm"),
        .up = {{{mlp + "gate_proj", sizes.inner}, {mlp + "up_proj", sizes.inner}},
               width,
               dialect.feed_forward_bias},
        .activation = activation,
        .gated = true,
        .down = {{{mlp + "down_proj", width}}, sizes.inner, dialect.feed_forward_bias},
        .feed_forward_norm = input_norm(i + 1),
    });
    if (dialect.head_norm) {
      model.layers.back().head_norm = {attn + "q_norm", attn + "k_norm", epsilon};
    }
  }
  return model;
}

absl::StatusOr<Architecture> Describe(const Json& config, const Dialect& dialect) {
  ASSIGN_OR_RETURN(const Sizes sizes, ParseSizes(config, dialect.defaults));
  ASSIGN_OR_RETURN(const AttentionSpec attention, DescribeAttention(config, sizes, dialect));
  ASSIGN_OR_RETURN(Architecture model, DescribeLayers(config, dialect, sizes, attention));
  AttentionKind full = {attention};
  ASSIGN_OR_RETURN(full.rotary, ParseRotary(config, {config["rope_theta"], dialect.theta,
                                                     attention.head_size, sizes.positions}));
  AttentionKind sliding = full;
  if (dialect.window > 0) sliding.attention.window = WindowOf(attention, dialect.window);
  const auto slides = [&](int layer) {
    return dialect.window > 0 && layer >= dialect.first_sliding_layer;
  };
  RETURN_IF_ERROR(AssignKinds(config["layer_types"], slides, full, sliding, model));
  if (dialect.slides_everywhere && dialect.window > 0 && !model.kinds.front().attention.window) {
    return config["layer_types"].Refuse("this family has its sliding_window in every layer");
  }
  return model;
}

// Its two kinds of layer have a rotary base each, and only the global ones are scaled.
absl::Status DescribeGemmaKinds(const Json& config, const Sizes& sizes, AttentionSpec attention,
                                Architecture& model) {
  ASSIGN_OR_RETURN(const int64_t scalar, config["query_pre_attn_scalar"].IntOr(256, 1, kMaxWidth));
  attention.q_scaling = static_cast<float>(std::sqrt(1.0 * scalar / attention.head_size));
  AttentionKind full = {attention};
  AttentionKind sliding = {attention};
  ASSIGN_OR_RETURN(full.rotary, ParseLayerRotary(config, "full_attention", /*scaled=*/true,
                                                 {config["rope_theta"], 1e6, attention.head_size,
                                                  sizes.positions}));
  ASSIGN_OR_RETURN(sliding.rotary, ParseLayerRotary(config, "sliding_attention", /*scaled=*/false,
                                                    {config["rope_local_base_freq"], 1e4,
                                                     attention.head_size, sizes.positions}));
  ASSIGN_OR_RETURN(const int64_t window, config["sliding_window"].IntOr(4096, 1, kMaxLength));
  const bool shared_out = config["use_bidirectional_attention"].truthy();  // Between the two sides.
  sliding.attention.window = WindowOf(attention, shared_out ? window / 2 : window);
  ASSIGN_OR_RETURN(const int period, config["sliding_window_pattern"].IntOr(6, 1, INT32_MAX));
  const auto slides = [&](int layer) { return (layer + 1) % period != 0; };
  return AssignKinds(config["layer_types"], slides, full, sliding, model);
}

// Null means no window, where a missing field means the default.
absl::StatusOr<int64_t> ParseWindow(const Json& config) {
  const Json window = config["sliding_window"];
  return window.IntOr(window.is_null() ? 0 : 4096, 1, kMaxLength);
}

absl::StatusOr<Dialect> QwenDialect(const Json& config) {
  Dialect dialect = {.defaults = {4096, 22016, 32, 32, 151936, 32768}, .kv_heads = 32};
  ASSIGN_OR_RETURN(const bool slides, config["use_sliding_window"].BoolOr(false));
  if (!slides) return dialect;
  ASSIGN_OR_RETURN(dialect.window, ParseWindow(config));
  ASSIGN_OR_RETURN(dialect.first_sliding_layer,
                   config["max_window_layers"].IntOr(28, 0, INT32_MAX));
  return dialect;
}

}  // namespace

absl::StatusOr<Architecture> DescribeLlama(const Json& config) {
  Dialect dialect = {.defaults = {4096, 11008, 32, 32, 32000, 2048}};
  ASSIGN_OR_RETURN(dialect.qkv_bias, config["attention_bias"].BoolOr(false));
  dialect.out_bias = dialect.qkv_bias;
  ASSIGN_OR_RETURN(dialect.feed_forward_bias, config["mlp_bias"].BoolOr(false));
  return Describe(config, dialect);
}

absl::StatusOr<Architecture> DescribeMistral(const Json& config) {
  Dialect dialect = {.defaults = {4096, 14336, 32, 32, 32000, 131072}, .kv_heads = 8};
  ASSIGN_OR_RETURN(dialect.window, ParseWindow(config));
  return Describe(config, dialect);
}

absl::StatusOr<Architecture> DescribeQwen2(const Json& config) {
  ASSIGN_OR_RETURN(Dialect dialect, QwenDialect(config));
  dialect.qkv_bias = true;
  return Describe(config, dialect);
}

absl::StatusOr<Architecture> DescribeQwen3(const Json& config) {
  ASSIGN_OR_RETURN(Dialect dialect, QwenDialect(config));
  ASSIGN_OR_RETURN(dialect.qkv_bias, config["attention_bias"].BoolOr(false));
  dialect.out_bias = dialect.qkv_bias;
  dialect.head_size = 128;
  dialect.head_norm = true;
  return Describe(config, dialect);
}

absl::StatusOr<Architecture> DescribeMixtral(const Json& config) {
  Dialect dialect = {.defaults = {4096, 14336, 32, 32, 32000, 131072},
                     .kv_heads = 8,
                     .slides_everywhere = true,
                     .epsilon = 1e-5,
                     .theta = 1e6};
  ASSIGN_OR_RETURN(dialect.window, config["sliding_window"].IntOr(0, 1, kMaxLength));
  ASSIGN_OR_RETURN(Architecture model, Describe(config, dialect));
  RETURN_IF_ERROR(AddMixtralExperts(config, model));
  return model;
}

// Unlike Qwen3's, its window is in every layer.
absl::StatusOr<Architecture> DescribeQwen3Moe(const Json& config) {
  Dialect dialect = {.defaults = {2048, 6144, 24, 32, 151936, 32768},
                     .kv_heads = 4,
                     .head_norm = true,
                     .slides_everywhere = true};
  ASSIGN_OR_RETURN(dialect.qkv_bias, config["attention_bias"].BoolOr(false));
  dialect.out_bias = dialect.qkv_bias;
  ASSIGN_OR_RETURN(const bool slides, config["use_sliding_window"].BoolOr(false));
  if (slides) {
    ASSIGN_OR_RETURN(dialect.window, ParseWindow(config));
  }
  ASSIGN_OR_RETURN(Architecture model, Describe(config, dialect));
  RETURN_IF_ERROR(AddQwen3Experts(config, model));
  return model;
}

// Gemma 3 also normalises each branch's output, and stores every norm's weights less 1.
absl::StatusOr<Architecture> DescribeGemma3(const Json& config) {
  Dialect dialect = {.defaults = {2304, 9216, 26, 8, 262208, 131072},
                     .kv_heads = 4,
                     .head_size = 256,
                     .activation_field = "hidden_activation",
                     .activation = "gelu_pytorch_tanh",
                     .head_norm = true,
                     .tied = true};
  ASSIGN_OR_RETURN(dialect.qkv_bias, config["attention_bias"].BoolOr(false));
  dialect.out_bias = dialect.qkv_bias;
  ASSIGN_OR_RETURN(const Sizes sizes, ParseSizes(config, dialect.defaults));
  ASSIGN_OR_RETURN(const AttentionSpec attention, DescribeAttention(config, sizes, dialect));
  ASSIGN_OR_RETURN(Architecture model, DescribeLayers(config, dialect, sizes, attention));
  model.words.scale = std::sqrt(static_cast<float>(sizes.width));
  model.embedding_norm.offset = 1;
  const Json softcap = config["final_logit_softcapping"];
  ASSIGN_OR_RETURN(model.language_head->softcap, softcap.NumberOr(0));
  if (model.language_head->softcap < 0) return softcap.Refuse("must not be negative");
  for (int i = 0; i < sizes.layers; ++i) {
    LayerSpec& layer = model.layers[i];
    layer.head_norm->offset = layer.attention_norm.offset = layer.feed_forward_norm.offset = 1;
    layer.attention_out_norm = layer.down_norm = layer.attention_norm;
    layer.attention_norm.name = absl::StrCat("layers.", i, ".pre_feedforward_layernorm");
    layer.down_norm->name = absl::StrCat("layers.", i, ".post_feedforward_layernorm");
  }
  RETURN_IF_ERROR(DescribeGemmaKinds(config, sizes, attention, model));
  return model;
}

absl::StatusOr<ReadoutSpec> DescribeDecoderHead(const Json& config, int width, int labels) {
  ReadoutSpec head = {{Pooling::kLast}, {{LinearSpec{{{"score", labels}}, width, false}}}};
  if (const Json padding = config["pad_token_id"]; padding.present()) {
    ASSIGN_OR_RETURN(head.padding_id, padding.Int(-1, kMaxTableRows));
  }
  return head;
}

}  // namespace ringattn::encoder
