// BERT, and RoBERTa and XLM-R, which differ from it only in how they number positions.
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "encoder/families/families.h"

namespace ringattn::encoder {

absl::StatusOr<Architecture> DescribeBert(const Json& config) {
  ASSIGN_OR_RETURN(const Sizes sizes, ParseSizes(config, {}));
  ASSIGN_OR_RETURN(const int64_t types, config["type_vocab_size"].IntOr(2, 1, kMaxTableRows));
  ASSIGN_OR_RETURN(const auto activation, ParseActivation(config["hidden_act"], "gelu"));
  ASSIGN_OR_RETURN(const float epsilon, ParseEpsilon(config["layer_norm_eps"], 1e-12));
  const Json positions = config["position_embedding_type"];
  ASSIGN_OR_RETURN(const std::string& kind, positions.StringOr("absolute"));
  if (kind != "absolute") return positions.Refuse("only \"absolute\" is supported");
  ASSIGN_OR_RETURN(AttentionSpec attention, SplitIntoHeads(config, sizes));
  ASSIGN_OR_RETURN(attention.causal, config["is_decoder"].BoolOr(false));

  const int width = sizes.width;
  Architecture model = {.width = width,
                        .max_tokens = sizes.positions,
                        .words = {"embeddings.word_embeddings", sizes.words},
                        .positions = TableSpec{"embeddings.position_embeddings", sizes.positions},
                        .token_types = TableSpec{"embeddings.token_type_embeddings", types},
                        .embedding_norm = {"embeddings.LayerNorm", epsilon},
                        .kinds = {{attention}}};
  for (int i = 0; i < sizes.layers; ++i) {
    const std::string layer = absl::StrCat("encoder.layer.", i, ".");
    model.layers.push_back({
        .qkv = {.parts = {{layer + "attention.self.query", width},
                          {layer + "attention.self.key", width},
                          {layer + "attention.self.value", width}},
                .inputs = width},
        .attention_out = {.parts = {{layer + "attention.output.dense", width}}, .inputs = width},
        .attention_norm = {layer + "attention.output.LayerNorm", epsilon},
        .up = {.parts = {{layer + "intermediate.dense", sizes.inner}}, .inputs = width},
        .activation = activation,
        .down = {.parts = {{layer + "output.dense", width}}, .inputs = sizes.inner},
        .feed_forward_norm = {layer + "output.LayerNorm", epsilon},
    });
  }
  return model;
}

absl::StatusOr<Architecture> DescribeRoberta(const Json& config) {
  ASSIGN_OR_RETURN(Architecture model, DescribeBert(config));
  ASSIGN_OR_RETURN(model.padding_id, config["pad_token_id"].IntOr(1, 0, kMaxTableRows));
  model.max_tokens -= *model.padding_id + 1;
  if (model.max_tokens > 0) return model;
  return config["max_position_embeddings"].Refuse(
      absl::StrCat("positions start at pad_token_id + 1, which is ", *model.padding_id + 1));
}

}  // namespace ringattn::encoder
