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
    {"gelu_python_tanh", kernels::Activation::kGeluTanh},
    {"gelu_accurate", kernels::Activation::kGeluTanh},
    {"relu", kernels::Activation::kRelu},
    {"silu", kernels::Activation::kSilu},
    {"swish", kernels::Activation::kSilu}};

constexpr Named<bool> kSlides[] = {
    {"full_attention", false}, {"sliding_attention", true}, {"attention", false}};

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

absl::StatusOr<Json> Either(const Json& usual, const Json& other) {
  if (!usual.present() || !other.present() || usual == other) return usual.Or(other);
  return other.Refuse(absl::StrCat(usual.field(), " means the same, and has another value"));
}

absl::StatusOr<Sizes> ParseSizes(const Json& config, const Sizes& defaults,
                                 const SizeNames& names) {
  const auto size = [&](const char* SizeNames::*name, int fallback,
                        int64_t most) -> absl::StatusOr<int64_t> {
    const Json usual = config[SizeNames().*name];
    RETURN_IF_ERROR(usual.IntOr(fallback, 1, most).status());
    ASSIGN_OR_RETURN(const Json field, Either(usual, config[names.*name]));
    return field.IntOr(fallback, 1, most);
  };
  Sizes sizes;
  ASSIGN_OR_RETURN(sizes.width, size(&SizeNames::width, defaults.width, kMaxWidth));
  ASSIGN_OR_RETURN(sizes.inner, size(&SizeNames::inner, defaults.inner, kMaxWidth));
  ASSIGN_OR_RETURN(sizes.layers, size(&SizeNames::layers, defaults.layers, kMaxLayers));
  ASSIGN_OR_RETURN(sizes.heads, size(&SizeNames::heads, defaults.heads, kMaxHeads));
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

Function FunctionOf(kernels::Activation activation) {
  switch (activation) {
    case kernels::Activation::kGelu:
      return Function::kGelu;
    case kernels::Activation::kGeluTanh:
      return Function::kGeluTanh;
    case kernels::Activation::kRelu:
      return Function::kRelu;
    case kernels::Activation::kSilu:
      break;
  }
  return Function::kSilu;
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
