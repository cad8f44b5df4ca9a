// T5's encoder: pre-norm, no biases, unscaled scores, and one relative bias for all layers.
#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "encoder/families/families.h"
#include "kernels/capabilities.h"

namespace ringattn::encoder {
namespace {

struct FeedForward {
  kernels::Activation activation = kernels::Activation::kRelu;
  bool gated = false;
};

// transformers derives two fields from feed_forward_proj, saves them, and lets the saved ones win.
absl::StatusOr<FeedForward> ParseFeedForward(const Json& config) {
  constexpr std::string_view kGated = "gated-";
  const Json field = config["feed_forward_proj"];
  ASSIGN_OR_RETURN(std::string name, field.StringOr("relu"));
  FeedForward parsed;
  ASSIGN_OR_RETURN(parsed.gated, config["is_gated_act"].BoolOr(name.starts_with(kGated)));
  if (name == "gated-gelu") name = "gelu_new";
  if (name.starts_with(kGated)) name.erase(0, kGated.size());
  ASSIGN_OR_RETURN(name, config["dense_act_fn"].StringOr(name));
  ASSIGN_OR_RETURN(parsed.activation, ActivationNamed(config["dense_act_fn"].Or(field), name));
  return parsed;
}

absl::StatusOr<AttentionSpec> DescribeAttention(const Json& config) {
  constexpr int kMaxBuckets = 1 << 10;
  constexpr int kMaxDistance = 1 << 16;
  AttentionSpec attention;
  ASSIGN_OR_RETURN(attention.heads,
                   config["num_attention_heads"].Or(config["num_heads"]).IntOr(8, 1, kMaxHeads));
  ASSIGN_OR_RETURN(attention.head_size,
                   config["head_dim"].Or(config["d_kv"]).IntOr(64, 1, kernels::kMaxHeadSize));
  attention.kv_heads = attention.heads;
  attention.q_scaling = static_cast<float>(1 / std::sqrt(attention.head_size));
  BucketedBias& bias = attention.bucketed_bias.emplace();
  ASSIGN_OR_RETURN(bias.buckets,
                   config["relative_attention_num_buckets"].IntOr(32, 4, kMaxBuckets));
  const Json distance = config["relative_attention_max_distance"];
  ASSIGN_OR_RETURN(bias.max_distance, distance.IntOr(128, 1, kMaxDistance));
  if (bias.max_distance > bias.buckets / 4) return attention;
  return distance.Refuse(absl::StrCat("must be above a quarter of the ", bias.buckets, " buckets"));
}

}  // namespace

absl::StatusOr<Architecture> DescribeT5(const Json& config) {
  RETURN_IF_ERROR(config.RefuseAnyOf({"is_decoder"}));
  ASSIGN_OR_RETURN(const int width,
                   config["hidden_size"].Or(config["d_model"]).IntOr(512, 1, kMaxWidth));
  ASSIGN_OR_RETURN(const int inner, config["d_ff"].IntOr(2048, 1, kMaxWidth));
  ASSIGN_OR_RETURN(const int layers,
                   config["num_hidden_layers"].Or(config["num_layers"]).IntOr(6, 1, kMaxLayers));
  ASSIGN_OR_RETURN(const int64_t words, config["vocab_size"].IntOr(32128, 1, kMaxTableRows));
  ASSIGN_OR_RETURN(const int64_t limit, config["n_positions"].IntOr(kMaxLength, 1, kMaxLength));
  ASSIGN_OR_RETURN(const float epsilon, ParseEpsilon(config["layer_norm_epsilon"], 1e-6));
  ASSIGN_OR_RETURN(const FeedForward feed_forward, ParseFeedForward(config));
  ASSIGN_OR_RETURN(const AttentionSpec attention, DescribeAttention(config));
  const auto sublayer = [](int block, int index) {
    return absl::StrCat("encoder.block.", block, ".layer.", index, ".");
  };
  const auto norm_before = [&](int block, int index) {
    const std::string owner = block == layers ? "encoder.final_" : sublayer(block, index);
    return NormSpec{owner + "layer_norm", epsilon, kernels::NormKind::kRms, false,
                    /*replaces_stream=*/false};
  };

  const int heads = attention.heads * attention.head_size;
  Architecture model = {
      .naming = {.aliases = {{"encoder.embed_tokens", "shared"}}},  // A tied table is saved once.
      .width = width,
      .max_tokens = limit,
      .half_dtype = DType::kBF16,
      .words = {"encoder.embed_tokens", words},
      .embedding_norm = norm_before(0, 0),
      .relative_bias = TableSpec{sublayer(0, 0) + "SelfAttention.relative_attention_bias",
                                 attention.bucketed_bias->buckets},
      .kinds = {{attention}}};
  for (int i = 0; i < layers; ++i) {
    const std::string attn = sublayer(i, 0) + "SelfAttention.";
    const std::string dense = sublayer(i, 1) + "DenseReluDense.";
    std::vector<LinearSpec::Part> up = {{dense + "wi", inner}};
    if (feed_forward.gated) up = {{dense + "wi_0", inner}, {dense + "wi_1", inner}};
    model.layers.push_back({
        .qkv = {{{attn + "q", heads}, {attn + "k", heads}, {attn + "v", heads}}, width, false},
        .attention_out = {{{attn + "o", width}}, heads, false},
        .attention_norm = norm_before(i, 1),
        .up = {up, width, false},
        .activation = feed_forward.activation,
        .gated = feed_forward.gated,
        .down = {{{dense + "wo", width}}, inner, false},
        .feed_forward_norm = norm_before(i + 1, 0),
    });
  }
  return model;
}

}  // namespace ringattn::encoder
