#include "encoder/encoder.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "encoder/checkpoint/fingerprint.h"
#include "encoder/checkpoint/sentence_files.h"
#include "encoder/pass.h"

namespace ringattn::encoder {
namespace {

class LoadedModel final : public Model {
 public:
  explicit LoadedModel(Network network) : network_(std::move(network)) {}

  const ModelInfo& info() const override { return network_.info; }

  absl::StatusOr<std::unique_ptr<Pass>> Start(internal::Group group, const PassOptions& options,
                                              std::span<const int32_t> ids) override {
    return StartPass(network_, std::move(group), options, ids);
  }

 private:
  const Network network_;
};

DType DefaultDType(const kernels::DeviceInfo& device, const Architecture& architecture) {
  if (device.kind == DeviceKind::kCpu) return DType::kF32;
  return device.compute_capability >= 80 ? architecture.half_dtype : DType::kF16;
}

absl::StatusOr<int64_t> ChooseMaxTokens(int64_t asked, int64_t own,
                                        const Architecture& architecture) {
  if (asked == 0) return std::min(own, architecture.max_tokens);
  const int64_t positions = architecture.positions ? architecture.max_tokens : kMaxLength;
  if (asked < 0 || asked > positions) {
    return absl::InvalidArgumentError(
        absl::StrCat("max_tokens is ", asked, ", but the model has ", positions, " positions"));
  }
  return asked;
}

absl::StatusOr<ModelInfo> Summarize(const kernels::DeviceInfo& device,
                                    const Architecture& architecture,
                                    const SentenceSettings& settings, const ModelOptions& options) {
  ASSIGN_OR_RETURN(const int64_t max_tokens,
                   ChooseMaxTokens(options.max_tokens, settings.max_tokens, architecture));
  // Only the last token of a causal model has seen the whole text.
  const bool causal = architecture.kinds[0].attention.causal;
  ModelInfo info = {.architecture = architecture.name,
                    .dtype = options.dtype.value_or(DefaultDType(device, architecture)),
                    .vocab_size = architecture.words.rows,
                    .max_tokens = max_tokens,
                    .width = architecture.width,
                    .layers = static_cast<int>(architecture.layers.size()),
                    .pooling = settings.pooling.value_or(causal ? Pooling::kLast : Pooling::kMean),
                    .normalize = settings.normalize,
                    .exclude_prompt = settings.exclude_prompt,
                    .lowercase = settings.lowercase,
                    .tokenizer_json = settings.tokenizer_json,
                    .prompts = settings.prompts,
                    .default_prompt_name = settings.default_prompt_name};
  for (const AttentionKind& kind : architecture.kinds) {
    info.layer_kinds.push_back({kind.attention});
    info.layer_kinds.back().attention.dtype = info.dtype;
  }
  for (const LayerSpec& layer : architecture.layers) {
    ++info.layer_kinds[layer.kind].layers;
    for (const LinearSpec* linear : {&layer.qkv, &layer.attention_out, &layer.up, &layer.down}) {
      info.layer_weights += int64_t{linear->inputs} * linear->outputs();
    }
  }
  DescribePassMemory(architecture, device.kind, info);
  return info;
}

}  // namespace

absl::Status CheckLengths(const ModelInfo& info, std::span<const int64_t> lengths) {
  if (lengths.empty()) return absl::InvalidArgumentError("the batch has no sequence");
  for (size_t i = 0; i < lengths.size(); ++i) {
    if (lengths[i] < 1 || lengths[i] > info.max_tokens) {
      return absl::InvalidArgumentError(absl::StrCat("sequence ", i, " has ", lengths[i],
                                                     " tokens, but the model takes from 1 to ",
                                                     info.max_tokens));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Model>> Model::Load(kernels::Device& device,
                                                   const std::filesystem::path& folder,
                                                   const ModelOptions& options) {
  if (std::error_code ignored; !std::filesystem::is_directory(folder, ignored)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the model ", folder.string(), " is not a folder"));
  }
  const Fingerprint fingerprint;
  SentenceSettings settings = {.model_folder = folder};
  if (!options.random_weights) {
    ASSIGN_OR_RETURN(settings, ReadSentenceSettings(folder));
  }
  const std::filesystem::path& model_folder = settings.model_folder;

  Network network = {.device = &device};
  ASSIGN_OR_RETURN(const Json config, Json::ReadObject(model_folder / "config.json"));
  ASSIGN_OR_RETURN(network.architecture, DescribeArchitecture(config));
  ASSIGN_OR_RETURN(network.info, Summarize(device.info(), network.architecture, settings, options));
  TensorIndex checkpoint;
  if (!options.random_weights) {
    ASSIGN_OR_RETURN(checkpoint, IndexTensors(model_folder));
  }
  ASSIGN_OR_RETURN(network.projection,
                   Projection::Load(device, network.info.width, settings.dense));
  network.info.embedding_width = network.projection.outputs();
  ASSIGN_OR_RETURN(network.ops, kernels::EncoderOps::Create(device, network.info.dtype));
  ASSIGN_OR_RETURN(network.weights, LoadWeights(device, network.architecture, network.info.dtype,
                                                options.random_weights ? nullptr : &checkpoint));
  Fingerprint::Add(
      absl::StrCat(std::string(Name(network.info.dtype)), " ", network.info.max_tokens));
  network.info.fingerprint = fingerprint.Digest();
  return std::make_unique<LoadedModel>(std::move(network));
}

}  // namespace ringattn::encoder
