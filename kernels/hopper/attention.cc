#include "kernels/hopper/attention.h"

#include <algorithm>

#include "kernels/arithmetic.h"
#include "kernels/hopper/launcher.h"

namespace ringattn::kernels::hopper {
namespace {

Variant SmallestVariantFor(const AttentionProblem& problem) {
  for (const auto make : {SageVariant64, SageVariant72, SageVariant80, SageVariant128, Variant32,
                          Variant64, Variant72, Variant80, Variant96, Variant128, Variant192}) {
    const Variant variant = make();
    if (problem.quantized == variant.shape.quantized &&
        problem.head_size <= variant.shape.head_size &&
        problem.v_head_size <= variant.shape.v_head_size) {
      return variant;
    }
  }
  return Variant256();
}

// A pair of blocks reads K and V once for both, which saves power. But it works in tiles of twice
// the height, which waste more on short segments and along a mask's edges.
bool PairsPayOff(const AttentionProblem& problem, const BlockSchedule& schedule, int rows) {
  constexpr int kShortestWindow = 8192;
  if (int64_t{problem.mask.left} + problem.mask.right < kShortestWindow) return false;
  int64_t alone = 0;
  int64_t paired = 0;
  for (const QuerySegment& segment : schedule.queries) {
    alone += RoundUp(segment.length, rows);
    paired += RoundUp(segment.length, 2 * rows);
  }
  return paired * 100 <= alone * 102;
}

}  // namespace

absl::StatusOr<std::unique_ptr<BlockKernel>> PrepareAttention(Device& device,
                                                              const AttentionProblem& problem,
                                                              const BlockSchedule& schedule) {
  const Variant variant = SmallestVariantFor(problem);
  const int cluster_size = PairsPayOff(problem, schedule, variant.shape.rows()) ? 2 : 1;
  return PrepareLauncher(device, problem, schedule, variant, cluster_size);
}

}  // namespace ringattn::kernels::hopper
