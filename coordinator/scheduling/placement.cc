#include "coordinator/scheduling/placement.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "coordinator/scheduling/memory.h"
#include "daemon/wire.h"
#include "ringattn/plan/context_plan.h"

namespace ringattn::coordinator {
namespace {

// Such a job's ranks and mesh owe nothing to measured rates, or to the other texts of its batch.
bool IsBatchInvariant(const Job& job) {
  return job.model != nullptr && job.model->description().batch_invariant();
}

internal::Workload WorkloadOf(const internal::ValidSpec& spec, const Cost& cost) {
  return {spec, cost.passes, std::max(cost.flops - cost.passes * AttentionFlops(spec), 0.0)};
}

// Gives the placement this layout, and its memory. It fails if that overflows a fixed inbox.
absl::Status Measure(const Job& job, const Epoch& epoch, const internal::Layout& layout,
                     Placement& placement) {
  const Memory memory = MemoryOf(job, placement.precision.spec(), layout, epoch.device);
  placement.layout = layout;
  placement.bytes = memory.bytes - (epoch.inbox_bytes > 0 ? memory.inbox_bytes : 0);
  if (epoch.inbox_bytes == 0 || memory.inbox_bytes <= epoch.inbox_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "the job receives into ", memory.inbox_bytes, " bytes on each of ", placement.ranks,
      " ranks, but the limit of ", epoch.transport, " is ", epoch.inbox_bytes, " bytes. ",
      job.has_context() ? "Send fewer queries at a time" : "The nccl transport has no such limit"));
}

// The fastest mesh of the placement's ranks that fits in `budget`, or else the ring.
absl::Status ChooseMesh(const Job& job, const Epoch& epoch, int64_t budget, Placement& placement) {
  const internal::ValidSpec& spec = placement.precision.spec();
  const Strategy strategy = daemon::FromProto(job.execution.strategy());
  const int ranks = placement.ranks;
  if (job.has_context()) return Measure(job, epoch, internal::QueryLayout(ranks), placement);
  if (job.followers && job.followers->found) {
    return Measure(job, epoch, *job.followers->found, placement);
  }
  if (strategy == Strategy::kAuto && ranks > 1 && !IsBatchInvariant(job) &&
      CanEstimate(epoch.hardware, spec->dtype, ranks)) {
    for (const internal::Estimate& estimate :
         EstimateStrategies(WorkloadOf(spec, placement.cost), epoch.hardware, ranks, strategy)) {
      if (Measure(job, epoch, estimate.layout, placement).ok() && placement.bytes <= budget) {
        return absl::OkStatus();
      }
    }
  }
  internal::Layout layout = ChooseLayout(spec, std::max(ranks, job.ring_share), strategy);
  if (job.ring_share > 0) layout.head_order = layout.head_starts = {};  // It stands in for equals.
  return Measure(job, epoch, layout, placement);
}

}  // namespace

internal::Hardware Combine(const std::vector<internal::Hardware>& measured,
                           const std::map<int, std::string>& hosts) {
  using internal::Hardware;
  Hardware all;
  for (const Hardware& one : measured) {
    for (const auto rate : {&Hardware::flops, &Hardware::f32_flops, &Hardware::node_bytes,
                            &Hardware::network_bytes}) {
      if (one.*rate > 0 && (all.*rate == 0 || one.*rate < all.*rate)) all.*rate = one.*rate;
    }
    all.latency_seconds = std::max(all.latency_seconds, one.latency_seconds);
  }
  std::map<std::string, int> counts;
  for (const auto& [rank, host] : hosts) {
    all.ranks_per_node = std::max(all.ranks_per_node, ++counts[host]);
  }
  return all;
}

int ChooseCpSize(const internal::ValidSpec& spec, Strategy strategy, const Cost& cost,
                 DeviceKind device, const internal::Hardware& hardware, int live) {
  const int most = MostUsefulRanks(cost, device, live);
  if (most == 1 || !CanEstimate(hardware, spec->dtype, most)) return 1;
  return ChooseRanks(WorkloadOf(spec, cost), hardware, most, strategy);
}

absl::StatusOr<std::optional<Placement>> Place(const Job& job, const Epoch& epoch,
                                               bool beside_contexts) {
  std::vector<int64_t> budgets;
  for (const auto& [rank, budget] : epoch.budgets) {
    if (job.cp_group.empty() || std::ranges::count(job.cp_group, rank) > 0)
      budgets.push_back(budget);
  }
  const int named = job.execution.cp_size();
  if (std::ssize(budgets) < named) return std::nullopt;
  std::ranges::sort(budgets, std::greater());

  // The precision depends on no choice of ranks, so the scheduler is free to make any.
  Placement placement = {{job.spec, job.execution, WeakestKernel(epoch, job.cp_group)},
                         CostOf(job)};
  int most = named > 0 ? named : static_cast<int>(budgets.size());
  int& ranks = placement.ranks = most;
  if (named == 0 && IsBatchInvariant(job)) {
    ranks = 1;
    if (job.spec->lengths.size() > 1) most = 1;  // Only a text that is alone may need more.
  } else if (named == 0 && !job.has_context()) {
    ranks = ChooseCpSize(placement.precision.spec(), daemon::FromProto(job.execution.strategy()),
                         placement.cost, epoch.device, epoch.hardware, most);
  }
  for (;; ranks = std::min(2 * ranks, most)) {
    const absl::Status status = ChooseMesh(job, epoch, budgets.back(), placement);
    if (status.ok() && placement.bytes <= budgets[ranks - 1]) return placement;
    if (ranks < most) continue;
    RETURN_IF_ERROR(status);
    return absl::ResourceExhaustedError(absl::StrCat(
        "the job needs ", placement.bytes, " bytes on each of ", ranks, " ranks, but the limit is ",
        budgets[ranks - 1], " bytes", beside_contexts ? " beside the resident contexts" : ""));
  }
}

std::vector<int> ChooseMembers(const std::vector<int>& candidates, int count,
                               const std::map<int, std::string>& hosts) {
  // The host that is first to offer enough has the best ones.
  std::map<std::string, std::vector<int>> offers;
  for (const int rank : candidates) {
    std::vector<int>& offer = offers[hosts.at(rank)];
    offer.push_back(rank);
    if (std::ssize(offer) < count) continue;
    std::ranges::sort(offer);
    return offer;
  }
  std::vector<std::vector<int>> nodes;
  nodes.reserve(offers.size());
  for (auto& [host, offer] : offers) nodes.push_back(std::move(offer));
  std::ranges::sort(nodes, {}, [](const std::vector<int>& node) {
    return std::pair(-std::ssize(node), std::ranges::min(node));
  });
  std::vector<int> members;
  for (std::vector<int>& node : nodes) {
    node.resize(std::min(node.size(), count - members.size()));
    std::ranges::sort(node);
    members.insert(members.end(), node.begin(), node.end());
  }
  return members;
}

}  // namespace ringattn::coordinator
