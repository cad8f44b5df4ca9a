#include "worker/rank.h"

#include <unistd.h>

#include "base/host_name.h"
#include "base/status_macros.h"
#include "daemon/process.h"
#include "daemon/wire.h"
#include "worker/topology.h"

namespace ringattn::worker {
namespace {

v1::Pooling ToProto(encoder::Pooling pooling) {
  static_assert(static_cast<int>(encoder::Pooling::kLogprobs) + 1 == v1::POOLING_LOGPROBS);
  return static_cast<v1::Pooling>(static_cast<int>(pooling) + 1);
}

void Describe(const encoder::ModelInfo& info, const std::string& name,
              internal::ServedModel& served) {
  v1::Model& model = *served.mutable_description();
  model.set_name(name);
  model.set_fingerprint(info.fingerprint);
  model.set_architecture(info.architecture);
  model.set_dtype(daemon::ToProto(info.dtype));
  model.set_vocab_size(info.vocab_size);
  model.set_max_tokens(info.max_tokens);
  model.set_width(info.width);
  model.set_layers(info.layers);
  model.set_logprobs_obstacle(info.logprobs_obstacle);
  model.set_embedding_width(info.embedding_width);
  if (info.pooling) model.set_pooling(ToProto(*info.pooling));
  model.set_normalize(info.normalize);
  model.set_tokenizer_json(info.tokenizer_json);
  model.mutable_tokenizer_files()->insert(info.tokenizer_files.begin(), info.tokenizer_files.end());
  model.set_lowercase(info.lowercase);
  model.mutable_prompts()->insert(info.prompts.begin(), info.prompts.end());
  model.set_default_prompt_name(info.default_prompt_name);
  model.set_exclude_prompt(info.exclude_prompt);
  model.set_token_types(info.token_types);
  model.mutable_labels()->Assign(info.labels.begin(), info.labels.end());
  model.set_score_activation(info.score_activation);
  model.set_classifier(info.classifier);
  model.set_revision(info.revision);
  model.mutable_warnings()->Assign(info.warnings.begin(), info.warnings.end());
  model.set_weights(std::string(info.fp8 ? "fp8" : Name(info.dtype)));
  model.set_batch_invariant(info.batch_invariant);
  served.set_layers(info.layers);
  served.set_flops_per_token(2.0 * info.layer_weights);
  for (const encoder::LayerKind& kind : info.layer_kinds) {
    internal::LayerKind& described = *served.add_layer_kinds();
    *described.mutable_attention() = daemon::ToProto(kind.attention);
    described.set_layers(kind.layers);
  }
  served.set_rescaled_from(info.rescaled_from);
  served.set_fixed_bytes(info.fixed_bytes);
  served.set_bytes_per_token(info.bytes_per_token);
  served.set_bytes_per_chunk_token(info.bytes_per_chunk_token);
  served.set_chunk_tokens(info.chunk_tokens);
  served.set_bytes_per_sequence(info.bytes_per_sequence);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Rank>> Rank::Open(const Options& options) {
  auto rank = std::make_unique<Rank>();
  rank->options = options;
  RETURN_IF_ERROR(rank->thread.Run([&]() -> absl::Status {
    ASSIGN_OR_RETURN(rank->device, kernels::OpenDevice(options.device));
    rank->device->set_evictor(std::bind_front(&PrefixCache::Evict, &rank->prefixes));
    if (options.model_folder.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(rank->model,
                     encoder::Model::Load(*rank->device, options.model_folder, options.model));
    return absl::OkStatus();
  }));
  rank->data_port = std::make_unique<DataPort>(*rank->device, rank->thread, options.data_port);
  return rank;
}

internal::Hello Rank::Introduce() const {
  internal::Hello hello;
  hello.set_version(daemon::kVersion);
  hello.set_transport(std::string(Name(options.transport)));
  const kernels::DeviceInfo& info = device->info();
  v1::Rank& rank = *hello.mutable_rank();
  rank.set_rank(options.rank);
  rank.set_host(HostName());
  rank.set_pid(getpid());
  rank.set_device(info.kind == DeviceKind::kCpu ? "cpu" : absl::StrCat("cuda:", info.ordinal));
  rank.set_device_name(info.name);
  rank.set_device_uuid(GpuUuid(info));
  for (const KernelKind kernel : kernels::KernelsFor(info)) {
    rank.add_kernels(std::string(Name(kernel)));
  }
  rank.set_memory_budget_bytes(device->memory_budget());
  rank.set_memory_used_bytes(device->allocated_bytes());
  for (const std::string& warning : DeviceWarnings(info, options.device.sharers)) {
    hello.add_warnings(warning);
  }
  if (model == nullptr) return hello;
  Describe(model->info(), options.model_name, *hello.mutable_model());
  const encoder::WeightBytes& weights = model->info().weight_bytes;
  rank.set_resident_weight_bytes(weights.resident);
  rank.set_streamed_weight_bytes(weights.streamed);
  rank.set_streamed_bytes_per_pass(weights.per_pass);
  rank.set_streamed_bytes_per_second(weights.per_second);
  return hello;
}

}  // namespace ringattn::worker
