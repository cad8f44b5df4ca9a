#include "coordinator/scheduling/cost.h"

#include <algorithm>
#include <numeric>

#include "coordinator/requests/encode_request.h"
#include "kernels/arithmetic.h"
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

}  // namespace

double AttentionFlops(const internal::ValidSpec& spec) {
  double pairs = 0;
  for (size_t i = 0; i < spec->lengths.size(); ++i) {
    const int64_t queries = spec->lengths[i];
    const int64_t keys = spec->kv_lengths[i];
    pairs += internal::VisiblePairs(spec.mask(), {keys - queries, queries}, {0, keys});
  }
  return 2 * pairs * spec->heads * (spec->head_size + spec->v_head_size);
}

Cost CostOf(const Job& job) {
  const std::vector<int64_t>& lengths = job.spec->lengths;
  const int64_t tokens = std::reduce(lengths.begin(), lengths.end());
  if (job.model == nullptr) return {AttentionFlops(job.spec), tokens};
  double flops = job.model->flops_per_token() * tokens;
  for (const internal::LayerKind& kind : job.model->layer_kinds()) {
    flops += kind.layers() * AttentionFlops(LayerSpec(kind, lengths).value_or(job.spec));
  }
  // Short sequences gain more from batches side by side than from a ring, so the longest counts.
  return {flops, std::ranges::max(lengths), job.model->layers()};
}

int MostUsefulRanks(const Cost& cost, DeviceKind device, int live) {
  return static_cast<int>(
      std::clamp<int64_t>(cost.tokens / TuningFor(device).share_tokens, 1, live));
}

int SlicesPerTurn(const Cost& cost, DeviceKind device, int ranks, int slices) {
  const double slice_flops = std::max(cost.flops / ranks / slices, 1.0);
  return static_cast<int>(
      std::clamp<double>(TuningFor(device).turn_flops / slice_flops, 1, slices));
}

int64_t BatchTokensPerRank(int64_t tokens, DeviceKind device, int ranks) {
  const Tuning tuning = TuningFor(device);
  return std::clamp(CeilDiv(tokens, ranks), tuning.min_batch_tokens, tuning.max_batch_tokens);
}

int64_t SharedBatchTokens(DeviceKind device) { return 2 * TuningFor(device).min_batch_tokens; }

}  // namespace ringattn::coordinator
