#include "coordinator/scheduling/cost.h"

#include <algorithm>
#include <numeric>

#include "coordinator/requests/encode_request.h"
#include "coordinator/scheduling/fair_queue.h"
#include "kernels/arithmetic.h"
#include "ringattn/plan/kept_blocks.h"
#include "ringattn/plan/plan.h"

namespace ringattn::coordinator {
namespace {

// Round figures: they steer placement, and no result depends on them.
struct Tuning {
  int64_t share_tokens;  // Fewer leave much of a device idle.
  double turn_flops;     // Some tens of milliseconds.
  int64_t min_batch_tokens;
  int64_t max_batch_tokens;
};

constexpr Tuning TuningFor(DeviceKind device) {
  return device == DeviceKind::kCpu ? Tuning{512, 2e9, 512, 2048} : Tuning{2048, 2e13, 8192, 32768};
}

constexpr double kSliceSeconds = 0.02;

double FlopsPerPair(const internal::ValidSpec& spec) {
  return 2.0 * spec->heads * (spec->head_size + spec->v_head_size);
}

// It leaves out any block mask.
double FlopsOver(const internal::ValidSpec& spec, std::span<const int64_t> lengths,
                 std::span<const int64_t> kv_lengths) {
  double pairs = 0;
  for (size_t i = 0; i < lengths.size(); ++i) {
    const int64_t queries = lengths[i];
    const int64_t keys = kv_lengths[i];
    pairs += internal::VisiblePairs(spec.mask(), {keys - queries, queries}, {0, keys});
  }
  return pairs * FlopsPerPair(spec);
}

}  // namespace

double AttentionFlops(const internal::ValidSpec& spec) {
  if (spec.kept_blocks()) return spec.kept_blocks()->pairs() * FlopsPerPair(spec);
  return FlopsOver(spec, spec->lengths, spec->kv_lengths);
}

double EncodeFlops(const internal::ServedModel& model, std::span<const int64_t> lengths,
                   const Extent& extent, int64_t prefix) {
  std::vector<int64_t> keys(lengths.begin(), lengths.end());
  for (int64_t& count : keys) count += prefix;
  const auto tokens = static_cast<double>(std::reduce(lengths.begin(), lengths.end()));
  double flops = model.flops_per_token() * tokens;
  for (const internal::LayerKind& kind : model.layer_kinds()) {
    const absl::StatusOr<internal::ValidSpec> spec = LayerSpec(kind, {1});
    if (spec.ok()) flops += kind.layers() * FlopsOver(*spec, lengths, keys);
  }
  flops *= DepthOf(model, extent);
  const v1::Model& sizes = model.description();
  return flops + (extent.logprobs ? 2 * tokens * sizes.width() * sizes.vocab_size() : 0);
}

double PrefixFlops(const internal::ServedModel& model, int64_t tokens, const Extent& extent) {
  return EncodeFlops(model, {&tokens, 1}, {.layers = extent.layers});
}

double DepthOf(const internal::ServedModel& model, const Extent& extent) {
  return extent.layers > 0 ? 1.0 * extent.layers / model.layers() : 1;
}

double CopySeconds(const v1::Rank& rank) {
  const auto bytes = static_cast<double>(rank.streamed_bytes_per_pass());
  return bytes > 0 ? bytes / rank.streamed_bytes_per_second() : 0;
}

Cost CostOf(const Job& job) {
  const std::vector<int64_t>& lengths = job.spec->lengths;
  if (job.model == nullptr) {
    return {AttentionFlops(job.spec), std::reduce(lengths.begin(), lengths.end())};
  }
  const int layers = job.extent.layers > 0 ? job.extent.layers : job.model->layers();
  // Short sequences gain more from batches side by side than from a ring, so the longest counts.
  const int64_t longest = std::ranges::max(lengths);
  if (!job.followers) return {EncodeFlops(*job.model, lengths, job.extent), longest, layers};
  const Followers& inputs = *job.followers;
  return {EncodeFlops(*job.model, inputs.lengths, job.extent, inputs.position) +
              (inputs.found ? 0 : PrefixFlops(*job.model, longest, job.extent)),
          std::max(longest, std::ranges::max(inputs.lengths)), layers};
}

int MostUsefulRanks(const Cost& cost, DeviceKind device, int live) {
  return static_cast<int>(
      std::clamp<int64_t>(cost.tokens / TuningFor(device).share_tokens, 1, live));
}

// Jobs on a rank take a slice each in turn, so a longer slice is a larger share.
double SliceFlops(const Job& job, const Epoch& epoch) {
  const double rate =
      job.spec->dtype == DType::kF32 ? epoch.hardware.f32_flops : epoch.hardware.flops;
  return WeightOf(job.execution.priority()) *
         (rate > 0 ? rate * kSliceSeconds : TuningFor(epoch.device).turn_flops);
}

int LayersPerTurn(const Cost& cost, DeviceKind device, int ranks, int layers) {
  const double layer_flops = std::max(cost.flops / ranks / layers, 1.0);
  return static_cast<int>(
      std::clamp<double>(TuningFor(device).turn_flops / layer_flops, 1, layers));
}

int64_t BatchTokensPerRank(int64_t tokens, DeviceKind device, int ranks) {
  const Tuning tuning = TuningFor(device);
  return std::clamp(CeilDiv(tokens, ranks), tuning.min_batch_tokens, tuning.max_batch_tokens);
}

int64_t SharedBatchTokens(DeviceKind device) { return 2 * TuningFor(device).min_batch_tokens; }

}  // namespace ringattn::coordinator
