// The rates that the cost model needs, measured in a fraction of a second.
#include <algorithm>
#include <map>

#include "base/status_macros.h"
#include "ringattn/exchange.h"
#include "worker/bench/attend_workload.h"
#include "worker/bench/bench.h"
#include "worker/bench/timing.h"

namespace ringattn::worker {
namespace {

using internal::Group;

// The first call may load code or open a connection, and others may be disturbed.
absl::StatusOr<double> BestSeconds(kernels::Device& device, const Group& group,
                                   absl::FunctionRef<absl::Status()> call) {
  ASSIGN_OR_RETURN(const std::vector<double> ms, TimeBatch(device, group, 4, call));
  return std::max(std::ranges::min(ms), 1e-4) / 1e3;
}

// 0 if the memory budget is too small for the trial.
absl::StatusOr<double> AttentionRate(kernels::Device& device, DType dtype) {
  const bool cpu = device.info().kind == DeviceKind::kCpu;
  const int64_t tokens = cpu ? 256 : dtype == DType::kF32 ? 1024 : 4096;
  ASSIGN_OR_RETURN(
      const auto spec,
      internal::ValidSpec::From(
          {.dtype = dtype, .heads = cpu ? 4 : 32, .head_size = 128, .lengths = {tokens}}));
  const absl::StatusOr<AttendWorkload> work = PrepareAttend(device, {}, spec, {}, {}, 0);
  if (absl::IsResourceExhausted(work.status())) return 0;
  RETURN_IF_ERROR(work.status());
  ASSIGN_OR_RETURN(const double seconds, BestSeconds(device, {}, [&] { return work->Run(); }));
  return CountFlops(spec, {}, 0) / seconds;
}

struct Link {
  double bytes = 0;
  double latency_seconds = 0;
};

// Every member sends to its successor at once, as in a ring.
absl::StatusOr<Link> MeasureLink(kernels::Device& device, const Group& group) {
  if (group.size() == 1) return Link{};
  const int64_t large = int64_t{device.info().kind == DeviceKind::kCpu ? 1 : 8} << 20;
  auto exchange = internal::Exchange::Create(device, group, 2 * large, 1);
  const absl::Status agreed = AgreeToGoOn(device, group, exchange.status());
  if (absl::IsResourceExhausted(agreed) || absl::IsCancelled(agreed)) return Link{};
  RETURN_IF_ERROR(agreed);
  RETURN_IF_ERROR(device.Fill(exchange->inbox(large), 0, large));
  const auto time = [&](int64_t bytes) {
    return BestSeconds(device, group, [&]() -> absl::Status {
      exchange->AddSend((group.rank + 1) % group.size(), exchange->inbox(large), bytes, 0);
      exchange->AddReceive((group.rank + group.size() - 1) % group.size(), 0, bytes);
      RETURN_IF_ERROR(exchange->Start());
      return exchange->Finish();
    });
  };
  ASSIGN_OR_RETURN(const double latency, time(256));
  ASSIGN_OR_RETURN(const double seconds, time(large));
  return Link{large / std::max(seconds - latency, seconds / 4), latency};
}

// The ranks whose label is the same as this one's.
template <typename Label>
Group RanksAlike(internal::Transport& transport, std::span<const Label> labels) {
  Group group = {.transport = &transport, .members = {}};
  for (int rank = 0; rank < transport.size(); ++rank) {
    if (rank == transport.rank()) group.rank = group.size();
    if (labels[rank] == labels[transport.rank()]) group.members.push_back(rank);
  }
  return group;
}

}  // namespace

absl::StatusOr<internal::Hardware> MeasureRates(kernels::Device& device,
                                                internal::Transport& transport,
                                                std::span<const std::string> hosts) {
  std::map<std::string, int> seen;
  std::vector<int> places;  // Of each rank, among those of its host.
  for (const std::string& host : hosts) places.push_back(seen[host]++);
  const Group node = RanksAlike(transport, hosts);
  ASSIGN_OR_RETURN(const Link near, MeasureLink(device, node));
  ASSIGN_OR_RETURN(const Link far, MeasureLink(device, RanksAlike<int>(transport, places)));
  ASSIGN_OR_RETURN(const double flops, AttentionRate(device, DType::kF16));
  ASSIGN_OR_RETURN(const double f32_flops, AttentionRate(device, DType::kF32));
  return internal::Hardware{.ranks_per_node = node.size(),
                            .flops = flops,
                            .f32_flops = f32_flops,
                            .node_bytes = near.bytes,
                            .network_bytes = far.bytes,
                            .latency_seconds = std::max(near.latency_seconds, far.latency_seconds)};
}

}  // namespace ringattn::worker
