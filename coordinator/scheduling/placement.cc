#include "coordinator/scheduling/placement.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "ringattn/plan/workspace.h"

namespace ringattn::coordinator {
namespace {

internal::Workload WorkloadOf(const internal::ValidSpec& spec, const Work& work) {
  return {spec, work.passes, std::max(work.flops - work.passes * AttentionFlops(spec), 0.0)};
}

absl::StatusOr<Placement> Measure(const JobShape& job, const Epoch& epoch, int ranks,
                                  const internal::Layout& layout) {
  Placement placement = {layout};
  for (int rank = 0; rank < ranks; ++rank) {
    placement.bytes = std::max(placement.bytes, job.bytes(job.spec, layout, rank));
  }
  if (epoch.inbox_bytes == 0 || layout.mesh.ranks() == 1) return placement;
  const int64_t inbox = internal::InboxBytes(job.spec, layout, epoch.device);
  if (inbox > epoch.inbox_bytes) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the job receives into ", inbox, " bytes on each of ", ranks,
                     " ranks, but the limit of ", epoch.transport, " is ", epoch.inbox_bytes,
                     " bytes. The nccl transport has no such limit"));
  }
  placement.bytes -= inbox;
  return placement;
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

int ChooseCpSize(const internal::ValidSpec& spec, Strategy strategy, const Work& work,
                 DeviceKind device, const internal::Hardware& hardware, int live) {
  const int most = MostUsefulRanks(work, device, live);
  if (most == 1 || !CanEstimate(hardware, spec->dtype, most)) return 1;
  return ChooseRanks(WorkloadOf(spec, work), hardware, most, strategy);
}

absl::StatusOr<Placement> Place(const JobShape& job, const Epoch& epoch, int ranks) {
  if (job.strategy == Strategy::kAuto && ranks > 1 &&
      CanEstimate(epoch.hardware, job.spec->dtype, ranks)) {
    int64_t budget = INT64_MAX;
    for (const auto& [rank, own] : epoch.budgets) budget = std::min(budget, own);
    for (const internal::Estimate& estimate :
         EstimateStrategies(WorkloadOf(job.spec, job.work), epoch.hardware, ranks, job.strategy)) {
      absl::StatusOr<Placement> placement = Measure(job, epoch, ranks, estimate.layout);
      if (placement.ok() && placement->bytes <= budget) return placement;
    }
  }
  return Measure(job, epoch, ranks,
                 ChooseLayout(job.spec, std::max(ranks, job.ring_share), job.strategy));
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
