#include "coordinator/scheduling/precision.h"

#include <algorithm>
#include <utility>

#include "daemon/wire.h"
#include "kernels/capabilities.h"
#include "ringattn/plan/sage_policy.h"

namespace ringattn::coordinator {

KernelKind BestKernel(const v1::Rank& rank) {
  for (const kernels::KernelCapabilities& kernel : kernels::KernelTable()) {
    if (std::ranges::count(rank.kernels(), Name(kernel.kind)) > 0) return kernel.kind;
  }
  return KernelKind::kCpu;
}

KernelKind WeakestKernel(const Epoch& epoch, std::span<const int> group) {
  KernelKind weakest = KernelKind::kAuto;
  for (const auto& [rank, best] : epoch.best_kernels) {
    if (group.empty() || std::ranges::count(group, rank) > 0)
      weakest = kernels::LaterKernel(weakest, best);
  }
  return weakest;
}

Precision::Precision(const internal::ValidSpec& exact, const v1::Execution& execution,
                     KernelKind weakest)
    : exact_(&exact) {
  if (!execution.has_sage()) return;
  const Sage sage = daemon::FromProto(execution.sage());
  obstacle_ = internal::SageObstacle(
      *exact, sage, kernels::LaterKernel(weakest, daemon::FromProto(execution.kernel())));
  if (obstacle_) return;
  AttentionSpec spec = *exact;
  spec.sage = sage;
  absl::StatusOr<internal::ValidSpec> valid =
      internal::ValidSpec::From(std::move(spec), exact.kept_blocks());
  if (valid.ok()) {
    quantised_ = *std::move(valid);
  } else {
    obstacle_.emplace(valid.status().message());
  }
}

}  // namespace ringattn::coordinator
