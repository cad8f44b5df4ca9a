#include "ringattn/rates.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "absl/functional/function_ref.h"
#include "base/status_macros.h"
#include "ringattn/exchange.h"
#include "ringattn/executor.h"

namespace ringattn::internal {
namespace {

// The first call may load code or open a connection, and others may be disturbed.
absl::StatusOr<double> BestSeconds(kernels::Device& device, const Group& group,
                                   absl::FunctionRef<absl::Status()> call) {
  std::array<std::unique_ptr<kernels::Event>, 5> marks;
  for (std::unique_ptr<kernels::Event>& mark : marks) {
    ASSIGN_OR_RETURN(mark, device.CreateEvent());
  }
  for (size_t i = 0; i < marks.size(); ++i) {
    if (i > 0) RETURN_IF_ERROR(call());
    RETURN_IF_ERROR(marks[i]->Record());
  }
  RETURN_IF_ERROR(Drain(device, group));
  double best_ms = HUGE_VAL;
  for (size_t i = 1; i < marks.size(); ++i) {
    ASSIGN_OR_RETURN(const double ms, marks[i]->MillisecondsSince(*marks[i - 1]));
    best_ms = std::min(best_ms, ms);
  }
  return std::max(best_ms, 1e-4) / 1e3;
}

absl::StatusOr<double> TimeAttention(kernels::Device& device, DType dtype) {
  constexpr int kSize = 128;
  const bool cpu = device.info().kind == DeviceKind::kCpu;
  const int heads = cpu ? 4 : 32;
  const int64_t tokens = cpu ? 256 : dtype == DType::kF32 ? 1024 : 4096;
  ASSIGN_OR_RETURN(
      const auto spec,
      ValidSpec::From({.dtype = dtype, .heads = heads, .head_size = kSize, .lengths = {tokens}}));
  ASSIGN_OR_RETURN(const auto executor, Executor::Create(device, {}, spec, {}, {}));
  const int64_t count = tokens * heads * kSize;
  ASSIGN_OR_RETURN(const kernels::Buffer memory, device.Allocate(4 * count * SizeOf(dtype)));
  RETURN_IF_ERROR(device.FillNormal(memory.data(), dtype, 3 * count, 0));
  const auto part = [&](int index) { return memory.data() + index * count * SizeOf(dtype); };
  const AttentionTensors tensors = {{part(0)}, {part(1)}, {part(2)}, {part(3)}};
  ASSIGN_OR_RETURN(const double seconds,
                   BestSeconds(device, {}, [&] { return executor->Run(tensors); }));
  return 4.0 * tokens * count / seconds;
}

// 0 if the memory budget is too small for the trial.
absl::StatusOr<double> AttentionRate(kernels::Device& device, DType dtype) {
  absl::StatusOr<double> rate = TimeAttention(device, dtype);
  return absl::IsResourceExhausted(rate.status()) ? 0 : rate;
}

struct Link {
  double bytes = 0;
  double latency_seconds = 0;
};

// Every member sends to its successor at once, as in a ring.
absl::StatusOr<Link> MeasureLink(kernels::Device& device, const Group& group) {
  if (group.size() == 1) return Link{};
  const int64_t large = int64_t{device.info().kind == DeviceKind::kCpu ? 1 : 8} << 20;
  auto exchange = Exchange::Create(device, group, 2 * large, 1);
  const std::array ready = {static_cast<std::byte>(exchange.ok())};
  ASSIGN_OR_RETURN(const std::vector<std::byte> all, AllGather(device, group, ready));
  if (!absl::IsResourceExhausted(exchange.status())) RETURN_IF_ERROR(exchange.status());
  if (std::ranges::count(all, std::byte{0}) > 0) return Link{};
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
Group RanksAlike(Transport& transport, std::span<const Label> labels) {
  Group group = {.transport = &transport, .members = {}};
  for (int rank = 0; rank < transport.size(); ++rank) {
    if (rank == transport.rank()) group.rank = group.size();
    if (labels[rank] == labels[transport.rank()]) group.members.push_back(rank);
  }
  return group;
}

}  // namespace

absl::StatusOr<Hardware> MeasureRates(kernels::Device& device, Transport& transport,
                                      std::span<const std::string> hosts) {
  std::map<std::string, int> seen;
  std::vector<int> places;  // Of each rank, among those of its host.
  for (const std::string& host : hosts) places.push_back(seen[host]++);
  const Group node = RanksAlike(transport, hosts);
  ASSIGN_OR_RETURN(const Link near, MeasureLink(device, node));
  ASSIGN_OR_RETURN(const Link far, MeasureLink(device, RanksAlike<int>(transport, places)));
  ASSIGN_OR_RETURN(const double flops, AttentionRate(device, DType::kF16));
  ASSIGN_OR_RETURN(const double f32_flops, AttentionRate(device, DType::kF32));
  return Hardware{.ranks_per_node = node.size(),
                  .flops = flops,
                  .f32_flops = f32_flops,
                  .node_bytes = near.bytes,
                  .network_bytes = far.bytes,
                  .latency_seconds = std::max(near.latency_seconds, far.latency_seconds)};
}

}  // namespace ringattn::internal
