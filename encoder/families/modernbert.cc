// ModernBERT: pre-norm, with global layers among local ones, and a rotary base for each kind.
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "encoder/families/families.h"

namespace ringattn::encoder {
namespace {

absl::Status DescribeKinds(const Json& config, const Sizes& sizes, Architecture& model) {
  ASSIGN_OR_RETURN(const AttentionSpec attention, SplitIntoHeads(config, sizes));
  const auto rotary = [&](const char* layer_type, const Json& theta, double default_theta) {
    return ParseLayerRotary(config, layer_type, /*scaled=*/true,
                            {theta, default_theta, attention.head_size, sizes.positions});
  };
  AttentionKind global = {attention};
  ASSIGN_OR_RETURN(global.rotary, rotary("full_attention", config["global_rope_theta"], 16e4));

  AttentionKind local = {attention};
  const Json theta = config["local_rope_theta"];  // Null means the global one.
  ASSIGN_OR_RETURN(local.rotary, rotary("sliding_attention", theta,
                                        theta.is_null() ? global.rotary->theta : 1e4));
  ASSIGN_OR_RETURN(const int64_t window, config["local_attention"].IntOr(128, 1, kMaxLength));
  ASSIGN_OR_RETURN(const int64_t side, config["sliding_window"].IntOr(window / 2, 0, kMaxLength));
  local.attention.window = {side, side};

  ASSIGN_OR_RETURN(const int period, config["global_attn_every_n_layers"].IntOr(3, 1, INT32_MAX));
  const auto slides = [&](int layer) { return layer % period != 0; };
  return AssignKinds(config["layer_types"], slides, global, local, model);
}

}  // namespace

absl::StatusOr<Architecture> DescribeModernBert(const Json& config) {
  ASSIGN_OR_RETURN(const Sizes sizes, ParseSizes(config, {768, 1152, 22, 12, 50368, 8192}));
  ASSIGN_OR_RETURN(const auto activation, ParseActivation(config["hidden_activation"], "gelu"));
  ASSIGN_OR_RETURN(const float epsilon, ParseEpsilon(config["norm_eps"], 1e-5));
  ASSIGN_OR_RETURN(const bool norm_bias, config["norm_bias"].BoolOr(false));
  ASSIGN_OR_RETURN(const bool attention_bias, config["attention_bias"].BoolOr(false));
  ASSIGN_OR_RETURN(const bool mlp_bias, config["mlp_bias"].BoolOr(false));
  const auto norm = [&](const std::string& name, bool replaces_stream = false) {
    return NormSpec{name, epsilon, kernels::NormKind::kLayer, norm_bias, replaces_stream};
  };

  const int width = sizes.width;
  Architecture model = {.width = width,
                        .max_tokens = sizes.positions,
                        .half_dtype = DType::kBF16,
                        .words = {"embeddings.tok_embeddings", sizes.words},
                        .embedding_norm = norm("embeddings.norm", /*replaces_stream=*/true)};
  for (int i = 0; i < sizes.layers; ++i) {
    const std::string layer = absl::StrCat("layers.", i, ".");
    model.layers.push_back({
        .qkv = {{{layer + "attn.Wqkv", 3 * width}}, width, attention_bias},
        .attention_out = {{{layer + "attn.Wo", width}}, width, attention_bias},
        .attention_norm = norm(layer + "mlp_norm"),
        .up = {{{layer + "mlp.Wi", 2 * sizes.inner}}, width, mlp_bias},
        .activation = activation,
        .gated = true,
        .down = {{{layer + "mlp.Wo", width}}, sizes.inner, mlp_bias},
        .feed_forward_norm = norm(
            i + 1 == sizes.layers ? "final_norm" : absl::StrCat("layers.", i + 1, ".attn_norm")),
    });
  }
  RETURN_IF_ERROR(DescribeKinds(config, sizes, model));
  return model;
}

absl::StatusOr<ReadoutSpec> DescribeModernBertHead(const Json& config, int width, int labels) {
  constexpr Named<Pooling> kPoolings[] = {{"cls", Pooling::kCls}, {"mean", Pooling::kMean}};
  const Json field = config["classifier_pooling"];
  ASSIGN_OR_RETURN(const std::string name, field.StringOr("cls"));
  ASSIGN_OR_RETURN(const Pooling pooling, LookUp(field, name, "poolings", kPoolings));
  ASSIGN_OR_RETURN(const auto activation, ParseActivation(config["classifier_activation"], "gelu"));
  LinearSpec dense = {{{"head.dense", width}}, width};
  ASSIGN_OR_RETURN(dense.bias, config["classifier_bias"].BoolOr(false));
  NormSpec norm = {"head.norm"};
  ASSIGN_OR_RETURN(norm.epsilon, ParseEpsilon(config["norm_eps"], 1e-5));
  ASSIGN_OR_RETURN(norm.bias, config["norm_bias"].BoolOr(false));
  return ReadoutSpec{
      {pooling},
      {{dense, FunctionOf(activation)}, {norm}, {LinearSpec{{{"classifier", labels}}, width}}}};
}

}  // namespace ringattn::encoder
