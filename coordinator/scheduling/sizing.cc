#include "coordinator/scheduling/sizing.h"

#include <algorithm>

#include "kernels/arithmetic.h"
#include "ringattn/plan/plan.h"

namespace ringattn::coordinator {
namespace {

// Round figures: they steer placement, and no result depends on them.
struct Tuning {
  int64_t share_tokens;  // Fewer leave much of a device idle.
  double step_flops;     // Some tens of milliseconds.
  int64_t min_batch_tokens;
  int64_t max_batch_tokens;
};

constexpr Tuning TuningFor(DeviceKind device) {
  return device == DeviceKind::kCpu ? Tuning{512, 2e9, 512, 2048}
                                    : Tuning{2048, 2e13, 8192, 32768};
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

int MostUsefulRanks(const Work& work, DeviceKind device, int live) {
  return static_cast<int>(
      std::clamp<int64_t>(work.tokens / TuningFor(device).share_tokens, 1, live));
}

int SlicesPerStep(const Work& work, DeviceKind device, int ranks, int slices) {
  if (work.brief) return slices;
  const double slice_flops = std::max(work.flops / ranks / slices, 1.0);
  return static_cast<int>(
      std::clamp<double>(TuningFor(device).step_flops / slice_flops, 1, slices));
}

int64_t BatchTokensPerRank(int64_t tokens, DeviceKind device, int ranks) {
  const Tuning tuning = TuningFor(device);
  return std::clamp(CeilDiv(tokens, ranks), tuning.min_batch_tokens, tuning.max_batch_tokens);
}

int64_t SharedBatchTokens(DeviceKind device) { return 2 * TuningFor(device).min_batch_tokens; }

}  // namespace ringattn::coordinator
