// The mixtures of experts: decoders whose feed-forward layers give way to a router and experts.
#include "kernels/encoder/experts.h"

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "encoder/families/families.h"

namespace ringattn::encoder {
namespace {

// transformers takes the number of experts under either name in both families.
absl::Status ParseCounts(const Json& config, int fewest, ExpertsSpec& experts) {
  ASSIGN_OR_RETURN(const Json count, Either(config["num_local_experts"], config["num_experts"]));
  ASSIGN_OR_RETURN(experts.count, count.IntOr(experts.count, fewest, kernels::kMaxExperts));
  const Json active = config["num_experts_per_tok"];
  ASSIGN_OR_RETURN(experts.active, active.IntOr(experts.active, 1, kernels::kMaxExperts));
  if (experts.active <= experts.count || experts.count == 0) return absl::OkStatus();
  return active.Refuse(absl::StrCat("there are only ", experts.count, " experts"));
}

void ReplaceFeedForward(ExpertsSpec experts, int index, Architecture& model) {
  experts.name = absl::StrCat("layers.", index, ".mlp");
  LayerSpec& layer = model.layers[index];
  layer.experts = std::move(experts);
  layer.up = layer.down = {.bias = false};
}

}  // namespace

absl::Status AddMixtralExperts(const Json& config, Architecture& model) {
  ExpertsSpec experts = {.projections = {"w1", "w3", "w2"},
                         .count = 8,
                         .active = 2,
                         .inner = model.layers.front().down.inputs,
                         .renormalize = true};
  RETURN_IF_ERROR(ParseCounts(config, 1, experts));
  for (int i = 0; i < std::ssize(model.layers); ++i) ReplaceFeedForward(experts, i, model);
  model.naming.aliases.push_back({".mlp.", ".block_sparse_moe."});
  return absl::OkStatus();
}

absl::Status AddQwen3Experts(const Json& config, Architecture& model) {
  ExpertsSpec experts = {
      .projections = {"gate_proj", "up_proj", "down_proj"}, .count = 128, .active = 8};
  RETURN_IF_ERROR(ParseCounts(config, 0, experts));
  ASSIGN_OR_RETURN(experts.inner, config["moe_intermediate_size"].IntOr(768, 1, kMaxWidth));
  ASSIGN_OR_RETURN(experts.renormalize, config["norm_topk_prob"].BoolOr(false));
  ASSIGN_OR_RETURN(const int step, config["decoder_sparse_step"].IntOr(1, 1, INT32_MAX));
  std::vector<bool> dense(kMaxLayers, experts.count == 0);
  if (const Json listed = config["mlp_only_layers"]; listed.present()) {
    ASSIGN_OR_RETURN(const std::vector<Json> items, listed.Items());
    for (const Json& item : items) {
      ASSIGN_OR_RETURN(const int index, item.Int(0, kMaxLayers - 1));
      dense[index] = true;
    }
  }
  for (int i = 0; i < std::ssize(model.layers); ++i) {
    if (!dense[i] && (i + 1) % step == 0) ReplaceFeedForward(experts, i, model);
  }
  return absl::OkStatus();
}

}  // namespace ringattn::encoder
