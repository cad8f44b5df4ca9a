#include "encoder/encoder.h"

#include <unistd.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "encoder/checkpoint/description.h"
#include "encoder/checkpoint/fingerprint.h"
#include "encoder/invariance.h"
#include "encoder/layers.h"
#include "encoder/logprobs.h"
#include "encoder/pass.h"
#include "ringattn/plan/workspace.h"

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

absl::StatusOr<int64_t> ChooseMaxTokens(int64_t asked, const TextSettings& text,
                                        const Architecture& architecture) {
  const int64_t positions = architecture.positions ? architecture.max_tokens : kMaxLength;
  if (asked == 0) {
    return std::min(text.max_tokens, text.limit_is_chosen ? positions : architecture.max_tokens);
  }
  if (asked < 0 || asked > positions) {
    return absl::InvalidArgumentError(
        absl::StrCat("max_tokens is ", asked, ", but the model has ", positions, " positions"));
  }
  return asked;
}

bool HasExperts(const Architecture& architecture) {
  return std::ranges::any_of(architecture.layers,
                             [](const LayerSpec& layer) { return layer.experts.has_value(); });
}

absl::StatusOr<ModelInfo> Summarize(const kernels::DeviceInfo& device, const Description& model,
                                    const ModelOptions& options) {
  const Architecture& architecture = model.architecture;
  const SentenceSettings& settings = model.settings;
  ASSIGN_OR_RETURN(const int64_t max_tokens,
                   ChooseMaxTokens(options.max_tokens, settings.text, architecture));
  ModelInfo info = {.architecture = architecture.name,
                    .dtype = options.dtype.value_or(DefaultDType(device, architecture)),
                    .vocab_size = architecture.words.rows,
                    .max_tokens = max_tokens,
                    .width = architecture.width,
                    .layers = static_cast<int>(architecture.layers.size()),
                    .normalize = settings.normalize,
                    .exclude_prompt = settings.exclude_prompt,
                    .lowercase = settings.text.lowercase,
                    .tokenizer_json = settings.text.tokenizer_json,
                    .tokenizer_files = settings.text.tokenizer_files,
                    .prompts = settings.prompts,
                    .default_prompt_name = settings.default_prompt_name,
                    .revision = model.revision,
                    .warnings = model.warnings,
                    .batch_invariant = options.batch_invariant};
  if (info.batch_invariant) RETURN_IF_ERROR(InvariantKernel(device, info.dtype).status());
  if (info.batch_invariant && device.kind != DeviceKind::kCpu && HasExperts(architecture)) {
    return absl::InvalidArgumentError("--batch-invariant cannot run a mixture of experts on a GPU");
  }
  if (architecture.token_types) info.token_types = static_cast<int>(architecture.token_types->rows);
  if (model.embedding.poolings.size() == 1) info.pooling = model.embedding.poolings.front();
  for (const AttentionKind& kind : architecture.kinds) {
    info.layer_kinds.push_back({kind.attention});
    info.layer_kinds.back().attention.dtype = info.dtype;
    if (const int64_t from = kind.rotary ? kind.rotary->dynamic_from : INT64_MAX;
        from < INT64_MAX) {
      info.rescaled_from = info.rescaled_from > 0 ? std::min(info.rescaled_from, from) : from;
    }
  }
  for (const LayerSpec& layer : architecture.layers) {
    ++info.layer_kinds[layer.kind].layers;
    for (const LinearSpec* linear : {&layer.qkv, &layer.attention_out, &layer.up, &layer.down}) {
      info.layer_weights += int64_t{linear->inputs} * linear->outputs();
    }
    if (const std::optional<ExpertsSpec>& experts = layer.experts) {
      info.layer_weights +=
          (experts->count + int64_t{3} * experts->active * experts->inner) * info.width;
    }
  }
  return info;
}

Fp8Matrices ChooseFp8(const Description& model, const ModelOptions& options) {
  if (options.fp8) return Fp8Matrices::kAll;
  const bool meant = model.quantization && model.quantization->multiplies_in_fp8;
  return meant ? Fp8Matrices::kThoseStoredSo : Fp8Matrices::kNone;
}

// Names the matrices for which FP8 was wanted in vain.
void WarnOfFp8(Fp8Matrices wanted, Network& network) {
  ModelInfo& info = network.info;
  const kernels::DeviceInfo& device = network.device->info();
  int unfit = 0;
  for (const LayerSpec& layer : network.architecture.layers) {
    for (const LinearSpec* linear : {&layer.qkv, &layer.attention_out, &layer.up, &layer.down}) {
      if (!MultipliesInFp8(device, info.dtype, linear->inputs, linear->outputs())) ++unfit;
    }
  }
  const std::string dtype(Name(info.dtype));
  if (info.fp8 && HasExperts(network.architecture)) {
    info.warnings.push_back(absl::StrCat("quantize: the experts are multiplied in ", dtype));
  }
  if (wanted == Fp8Matrices::kNone || unfit == 0) return;
  info.warnings.push_back(
      MultipliesInFp8(device, info.dtype, kernels::kFp8Block, kernels::kFp8Block)
          ? absl::StrCat("quantize: FP8 needs a multiple of 128 inputs and of 16 outputs, so ",
                         unfit, " of the ", 4 * info.layers, " matrices are multiplied in ", dtype)
          : absl::StrCat("quantize: FP8 needs a Hopper GPU and a dtype of 16 bits, so the ",
                         "matrices are multiplied in ", dtype));
}

// The device memory of a pass over one sequence, on one rank.
absl::StatusOr<int64_t> JobBytes(const ModelInfo& info, int64_t tokens) {
  int64_t bytes = info.fixed_bytes + info.bytes_per_sequence + info.bytes_per_token * tokens +
                  info.bytes_per_chunk_token * std::min(tokens, info.chunk_tokens);
  for (const LayerKind& kind : info.layer_kinds) {
    AttentionSpec attention = kind.attention;
    attention.lengths = {tokens};
    if (auto& bias = attention.bucketed_bias) bias->table.resize(attention.heads * bias->buckets);
    ASSIGN_OR_RETURN(const auto spec, internal::ValidSpec::From(std::move(attention)));
    bytes += internal::ExecutorBytes(spec, {}, /*rank=*/0, /*strided=*/true);
  }
  return bytes;
}

// Shares out the memory budget among the experts' workspace, the weights and the jobs to come.
absl::Status PlaceWeights(const WeightSource& source, Network& network) {
  kernels::Device& device = *network.device;
  ModelInfo& info = network.info;
  ASSIGN_OR_RETURN(WeightSurvey survey, SurveyWeights(device, source));
  WeightSizes& sizes = survey.sizes;
  sizes.head_tile = Logprobs::HeadTileBytes(device.info().kind, info);
  info.fp8 = survey.fp8;
  DescribePassMemory(network.architecture, device.info().kind, info);

  DeviceRoom room = {.budget = device.memory_budget(),
                     .host = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE)};
  ASSIGN_OR_RETURN(room.least_job, JobBytes(info, 1));
  ASSIGN_OR_RETURN(room.full_job, JobBytes(info, std::min(info.max_tokens, info.chunk_tokens)));
  const int64_t spare = room.budget - device.allocated_bytes() - sizes.least() - room.least_job;
  auto mixture = Mixture::Create(device, *network.ops, info.dtype, network.architecture, spare / 8);
  room.used = device.allocated_bytes();
  ASSIGN_OR_RETURN(const WeightSplit split, SplitWeights(sizes, room));  // Its refusal says more.
  ASSIGN_OR_RETURN(network.mixture, std::move(mixture));
  ASSIGN_OR_RETURN(network.weights, LoadWeights(device, source, sizes, split));

  WeightBytes& bytes = info.weight_bytes;
  if (WeightStream* stream = network.weights.stream.get()) {
    bytes.per_pass = stream->bytes_per_pass();
    bytes.streamed = bytes.per_pass + sizes.words + sizes.output_table;
    ASSIGN_OR_RETURN(bytes.per_second, stream->MeasureBytesPerSecond());
  }
  bytes.resident = sizes.total() - bytes.streamed;
  return absl::OkStatus();
}

// Weights that were saved without their head, or with another one, still give embeddings.
absl::Status LoadHead(const Head& head, Tensors* checkpoint, Network& network) {
  ModelInfo& info = network.info;
  absl::StatusOr<Readout> readout =
      Readout::Load(*network.device, head.readout, info.width, checkpoint, info.batch_invariant);
  const bool of_modules = std::ranges::any_of(
      head.readout.steps, [](const StepSpec& step) { return !step.folder.empty(); });
  if (absl::IsInvalidArgument(readout.status()) && !of_modules) {
    if (head.declared) {
      info.warnings.push_back(
          absl::StrCat("this model gives no scores: ", readout.status().message()));
    }
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(network.head, std::move(readout));
  network.score_function = head.score_function;
  info.labels = head.labels;
  info.score_activation = absl::AsciiStrToLower(NameOf(head.score_function));
  info.classifier = head.declared;
  return absl::OkStatus();
}

// `checkpoint` is null if the weights are random.
absl::Status LoadNetwork(const Description& model, Fp8Matrices fp8, Tensors* checkpoint,
                         Network& network) {
  kernels::Device& device = *network.device;
  ModelInfo& info = network.info;
  ASSIGN_OR_RETURN(network.embedding, Readout::Load(device, model.embedding, info.width, checkpoint,
                                                    info.batch_invariant));
  info.embedding_width = network.embedding.outputs();
  if (const int kept = model.settings.truncate_dim; kept > 0) {
    info.embedding_width = std::min(info.embedding_width, kept);
  }
  if (model.head) RETURN_IF_ERROR(LoadHead(*model.head, checkpoint, network));
  ASSIGN_OR_RETURN(network.ops,
                   kernels::EncoderOps::Create(device, info.dtype, info.batch_invariant));
  info.logprobs_obstacle = LogprobsObstacle(model.architecture, checkpoint);
  RETURN_IF_ERROR(PlaceWeights(
      {model.architecture, info.dtype, fp8, checkpoint, info.logprobs_obstacle.empty()}, network));
  WarnOfFp8(fp8, network);
  RETURN_IF_ERROR(Layers::Tune(network));
  return checkpoint == nullptr ? absl::OkStatus() : checkpoint->CheckAdapterFits();
}

}  // namespace

absl::Status CheckCheckpoint(const std::filesystem::path& folder) {
  return ReadDescription(folder, /*config_only=*/false).status();
}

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
  const Fingerprint fingerprint;
  ASSIGN_OR_RETURN(Description model, ReadDescription(folder, options.random_weights));
  Tensors checkpoint;
  if (!options.random_weights) {
    const std::string sample = model.architecture.layers.front().qkv.parts.front().name + ".weight";
    ASSIGN_OR_RETURN(checkpoint,
                     Tensors::Open(model.settings.model_folder, model.weights_file,
                                   model.architecture.naming, sample, model.quantization));
  }
  Network network = {.device = &device, .architecture = model.architecture};
  ASSIGN_OR_RETURN(network.info, Summarize(device.info(), model, options));
  RETURN_IF_ERROR(LoadNetwork(model, ChooseFp8(model, options),
                              options.random_weights ? nullptr : &checkpoint, network));
  Fingerprint::Add(absl::StrCat(std::string(Name(network.info.dtype)), " ", network.info.max_tokens,
                                !network.info.fp8 ? ""
                                : options.fp8     ? " all in fp8"
                                                  : " fp8 as stored",
                                options.batch_invariant ? " batch-invariant" : ""));
  network.info.fingerprint = fingerprint.Digest();
  return std::make_unique<LoadedModel>(std::move(network));
}

}  // namespace ringattn::encoder
