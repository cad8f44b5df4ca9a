#include <algorithm>
#include <cmath>

#include "base/status_macros.h"
#include "coordinator/jobs/jobs.h"
#include "coordinator/requests/bench_request.h"
#include "coordinator/requests/request_limits.h"
#include "daemon/wire.h"

namespace ringattn::coordinator {
namespace {

void AddPrediction(const internal::Estimate& estimate, double flops, internal::PlanResult& result) {
  const internal::Mesh& mesh = estimate.layout.mesh;
  internal::Prediction& prediction = *result.add_predictions();
  prediction.set_cp_size(mesh.ranks());
  prediction.set_strategy(std::string(Name(mesh.strategy())));
  prediction.add_mesh(mesh.head_groups);
  prediction.add_mesh(mesh.ring_size);
  prediction.set_ms(estimate.seconds * 1e3);
  prediction.set_tflops(flops / estimate.seconds / 1e12);
  if (result.predictions_size() > 1) return;
  for (const internal::StepCost& cost : estimate.steps) {
    internal::PredictedStep& step = *prediction.add_steps();
    step.set_name(cost.name);
    step.set_bytes(cost.bytes);
    step.set_compute_ms(cost.compute_seconds * 1e3);
    step.set_transfer_ms(cost.transfer_seconds * 1e3);
    step.set_ms(cost.seconds * 1e3);
  }
}

absl::Status CheckRates(const internal::Rates& rates) {
  for (const double rate : {rates.flops(), rates.f32_flops(), rates.node_bytes(),
                            rates.network_bytes(), rates.latency_seconds()}) {
    if (!std::isfinite(rate) || rate < 0) {
      return Invalid("rates has ", rate, ", but each must be finite and at least 0");
    }
  }
  return absl::OkStatus();
}

// For one sequence on so many ranks, each of which copies all its streamed layers once.
void AddStreamingCost(const Cluster& cluster, const internal::Hardware& hardware, int64_t tokens,
                      int ranks, internal::PlanResult& result) {
  const auto model = cluster.membership.model();
  if (!model.ok()) return;
  const v1::ServiceStatus status = cluster.Describe();
  for (const v1::Rank& rank : status.ranks()) {
    const double ms = 1e3 * CopySeconds(rank);
    if (ms <= result.streaming().copy_ms()) continue;
    result.mutable_streaming()->set_bytes(rank.streamed_bytes_per_pass());
    result.mutable_streaming()->set_bytes_per_second(rank.streamed_bytes_per_second());
    result.mutable_streaming()->set_copy_ms(ms);
  }
  const bool f32 = (*model)->description().dtype() == v1::DTYPE_F32;
  const double flops_per_ms = (f32 ? hardware.f32_flops : hardware.flops) * ranks / 1e3;
  if (!result.has_streaming() || flops_per_ms == 0) return;
  internal::StreamingCost& cost = *result.mutable_streaming();
  const auto compute_ms = [&](int64_t length) {
    return EncodeFlops(**model, {&length, 1}, {}) / flops_per_ms;
  };
  cost.set_compute_ms(compute_ms(tokens));
  cost.set_added_ms(std::max(cost.copy_ms() - cost.compute_ms(), 0.0));
  int64_t exposed = 0;  // The longest sequence that waits for the copies.
  for (int64_t step = (kMaxLength + 1) / 2; step > 0; step /= 2) {
    if (compute_ms(exposed + step) < cost.copy_ms()) exposed += step;
  }
  cost.set_hidden_from_tokens(exposed + 1);
}

}  // namespace

absl::StatusOr<internal::PlanResult> RunPlan(const Cluster& cluster,
                                             const internal::PlanRequest& request) {
  ASSIGN_OR_RETURN(const internal::ValidSpec exact, BenchSpec(request.job()));
  RETURN_IF_ERROR(CheckRates(request.rates()));
  const std::shared_ptr<const Epoch> epoch = cluster.scheduler.epoch();
  if (epoch == nullptr) return absl::UnavailableError("no rank is up");

  internal::PlanResult result;
  *result.mutable_rates() = daemon::ToProto(epoch->hardware);
  result.mutable_rates()->MergeFrom(request.rates());
  internal::Hardware hardware = daemon::FromProto(result.rates());
  hardware.ranks_per_node = epoch->hardware.ranks_per_node;
  int live = static_cast<int>(epoch->budgets.size());
  DeviceKind device = epoch->device;
  KernelKind weakest = WeakestKernel(*epoch, {});
  if (request.nodes() != 0) {
    RETURN_IF_ERROR(CheckRange("ranks_per_node", request.ranks_per_node(), 1, kMaxRanks));
    RETURN_IF_ERROR(CheckRange("nodes", request.nodes(), 1, kMaxRanks / request.ranks_per_node()));
    hardware.ranks_per_node = request.ranks_per_node();
    live = request.nodes() * request.ranks_per_node();
    device = DeviceKind::kCuda;
    weakest = KernelKind::kAuto;  // The best GPUs.
  }
  RETURN_IF_ERROR(CheckExecution(request.execution(), live));
  const Precision precision(exact, request.execution(), weakest);
  precision.Report(result);
  const internal::ValidSpec& spec = precision.spec();
  if (!CanEstimate(hardware, spec->dtype, live)) {
    return Invalid(live, " ranks need rates that the service has not measured: give ",
                   "--tflops, --node-gb-s and --network-gb-s");
  }

  const Strategy strategy = daemon::FromProto(request.execution().strategy());
  const Cost cost = CostOf({exact});
  int chosen = request.execution().cp_size();
  std::vector<int> counts = {chosen};
  if (chosen == 0) {
    chosen = ChooseCpSize(spec, strategy, cost, device, hardware, live);
    counts = internal::RankCounts(live);
    std::erase(counts, chosen);
    counts.insert(counts.begin(), chosen);
  }
  for (const int ranks : counts) {
    for (const auto& estimate : EstimateStrategies({spec}, hardware, ranks, strategy)) {
      AddPrediction(estimate, cost.flops, result);
    }
  }
  AddStreamingCost(cluster, hardware, request.job().tokens(), chosen, result);
  return result;
}

}  // namespace ringattn::coordinator
