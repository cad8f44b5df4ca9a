#include "encoder/families/families.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "kernels/capabilities.h"

namespace ringattn::encoder {
namespace {

constexpr Named<kernels::Activation> kActivations[] = {
    {"gelu", kernels::Activation::kGelu},
    {"gelu_python", kernels::Activation::kGelu},
    {"gelu_new", kernels::Activation::kGeluTanh},
    {"gelu_fast", kernels::Activation::kGeluTanh},
    {"gelu_pytorch_tanh", kernels::Activation::kGeluTanh},
    {"relu", kernels::Activation::kRelu},
    {"silu", kernels::Activation::kSilu},
    {"swish", kernels::Activation::kSilu}};

constexpr Named<bool> kSlides[] = {{"full_attention", false}, {"sliding_attention", true}};

absl::Status ParseLayerTypes(const Json& field, std::vector<bool>& slides) {
  ASSIGN_OR_RETURN(const std::vector<Json> types, field.Items());
  // A longer list is what remains when a model is cut to its first layers.
  if (types.size() < slides.size()) {
    return field.Refuse(absl::StrCat("num_hidden_layers is ", slides.size()));
  }
  for (size_t i = 0; i < slides.size(); ++i) {
    ASSIGN_OR_RETURN(const std::string name, types[i].String());
    ASSIGN_OR_RETURN(slides[i], LookUp(types[i], name, "layer types", kSlides));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Sizes> ParseSizes(const Json& config, const Sizes& defaults) {
  Sizes sizes;
  ASSIGN_OR_RETURN(sizes.width, config["hidden_size"].IntOr(defaults.width, 1, kMaxWidth));
  ASSIGN_OR_RETURN(sizes.inner, config["intermediate_size"].IntOr(defaults.inner, 1, kMaxWidth));
  ASSIGN_OR_RETURN(sizes.layers, config["num_hidden_layers"].IntOr(defaults.layers, 1, kMaxLayers));
  ASSIGN_OR_RETURN(sizes.heads, config["num_attention_heads"].IntOr(defaults.heads, 1, kMaxHeads));
  ASSIGN_OR_RETURN(sizes.words, config["vocab_size"].IntOr(defaults.words, 1, kMaxTableRows));
  ASSIGN_OR_RETURN(sizes.positions,
                   config["max_position_embeddings"].IntOr(defaults.positions, 1, kMaxTableRows));
  return sizes;
}

absl::StatusOr<AttentionSpec> SplitIntoHeads(const Json& config, const Sizes& sizes) {
  const int head_size = sizes.width / sizes.heads;
  if (sizes.width % sizes.heads != 0 || head_size > kernels::kMaxHeadSize) {
    return config["num_attention_heads"].Refuse(
        absl::StrCat("must divide hidden_size, ", sizes.width, ", into heads of at most ",
                     kernels::kMaxHeadSize));
  }
  return AttentionSpec{.heads = sizes.heads, .kv_heads = sizes.heads, .head_size = head_size};
}

absl::StatusOr<float> ParseEpsilon(const Json& field, double fallback) {
  ASSIGN_OR_RETURN(const double epsilon, field.NumberOr(fallback));
  if (epsilon < 0 || epsilon > 1) return field.Refuse("must be from 0 to 1");
  return static_cast<float>(epsilon);
}

absl::StatusOr<kernels::Activation> ActivationNamed(const Json& field, const std::string& name) {
  return LookUp(field, name, "activations", kActivations);
}

absl::StatusOr<kernels::Activation> ParseActivation(const Json& field,
                                                    const std::string& fallback) {
  ASSIGN_OR_RETURN(const std::string name, field.StringOr(fallback));
  return ActivationNamed(field, name);
}

absl::Status AssignKinds(const Json& layer_types, absl::FunctionRef<bool(int layer)> slides,
                         const AttentionKind& full, const AttentionKind& sliding,
                         Architecture& model) {
  std::vector<bool> windowed(model.layers.size());
  for (size_t i = 0; i < windowed.size(); ++i) windowed[i] = slides(static_cast<int>(i));
  if (layer_types.present()) RETURN_IF_ERROR(ParseLayerTypes(layer_types, windowed));

  const int64_t windows = std::count(windowed.begin(), windowed.end(), true);
  if (windows > 0 && !sliding.attention.window) {
    return layer_types.Refuse("config.json sets no sliding window");
  }
  if (windows < std::ssize(windowed)) model.kinds.push_back(full);
  if (windows > 0) model.kinds.push_back(sliding);
  for (size_t i = 0; i < windowed.size(); ++i) {
    model.layers[i].kind = windowed[i] ? static_cast<int>(model.kinds.size()) - 1 : 0;
  }
  return absl::OkStatus();
}

}  // namespace ringattn::encoder
