#include "kernels/cudnn/plans.h"

#include <map>
#include <mutex>

#include "kernels/cuda/runtime.h"
#include "kernels/cudnn/trial.h"

namespace ringattn::kernels::cudnn {
namespace {

constexpr int kMostEngines = 8;

class PlanCache {
 public:
  // Never destroyed: CUDA may be gone by then.
  static PlanCache& Of(const Device& device) {
    static std::mutex mutex;
    static auto* const caches = new std::map<int, PlanCache>;
    const std::lock_guard lock(mutex);
    return (*caches)[device.info().ordinal];
  }

  absl::Status TryOnce(Device& device, const Variant& variant) {
    const std::lock_guard lock(mutex_);
    cuda::Activate(device);
    if (handle_ == nullptr) {
      ASSIGN_OR_RETURN(handle_, CreateHandle());
    }
    if (const auto found = trials_.find(variant); found != trials_.end()) return found->second;
    absl::Status trial =
        RunTrial(device, variant, [&](const Shape& shape, const Arguments& arguments) {
          return Execute(device, shape, arguments);
        });
    if (!absl::IsResourceExhausted(trial)) trials_.emplace(variant, trial);
    return trial;
  }

  absl::Status Run(Device& device, const Shape& shape, const Arguments& arguments) {
    const std::lock_guard lock(mutex_);
    return Execute(device, shape, arguments);
  }

 private:
  absl::Status Execute(Device& device, const Shape& shape, const Arguments& arguments) {
    cudaStream_t stream = cuda::Activate(device);
    ASSIGN_OR_RETURN(const Descriptor plan, Find(shape));
    return plan.Execute(handle_, Bind(arguments, shape.variant.form), stream);
  }

  // Plans are kept for good, since a captured CUDA graph may hold their kernels.
  absl::StatusOr<Descriptor> Find(const Shape& shape) {
    if (const auto found = plans_.find(shape); found != plans_.end()) return found->second;
    absl::StatusOr<Descriptor> plan = Build(shape);
    if (plan.ok()) plans_.emplace(shape, *plan);
    return plan;
  }

  // With the first engine that works, of those that cuDNN ranks by their speed. Its kernel cache
  // would be quicker, but gives wrong results in 9.19 once the pieces or the heads change.
  absl::StatusOr<Descriptor> Build(const Shape& shape) {
    using enum Attribute;
    const Descriptor graph = BuildGraph(handle_, shape);
    ASSIGN_OR_RETURN(const std::vector<Descriptor> engines,
                     Descriptor(DescriptorType::kEngineHeuristics)
                         .Set(kHeuristicsGraph, graph)
                         .Set(kHeuristicsMode, Heuristics::kModeA)
                         .Finalize()
                         .GetUpTo(kMostEngines, DescriptorType::kEngineConfig, kHeuristicsResults));
    absl::Status failure;
    for (const Descriptor& engine : engines) {
      Descriptor plan(DescriptorType::kExecutionPlan);
      plan.Set(kPlanHandle, handle_).Set(kPlanEngineConfig, engine).Finalize();
      const absl::StatusOr<int64_t> workspace = plan.GetInteger(kPlanWorkspaceSize);
      if (workspace.ok() && *workspace <= kWorkspaceBytes) return plan;
      failure.Update(workspace.status());
    }
    failure.Update(absl::UnimplementedError("cuDNN has no engine for this attention"));
    return failure;
  }

  std::mutex mutex_;  // For all below, since a handle serves one thread at a time.
  Handle handle_ = nullptr;
  std::map<Variant, absl::Status> trials_;
  std::map<Shape, Descriptor> plans_;
};

}  // namespace

absl::Status TryVariant(Device& device, const Variant& variant) {
  return PlanCache::Of(device).TryOnce(device, variant);
}

absl::Status RunPlan(Device& device, const Shape& shape, const Arguments& arguments) {
  return PlanCache::Of(device).Run(device, shape, arguments);
}

}  // namespace ringattn::kernels::cudnn
