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

// Collective. Whether `own` is true on every rank.
absl::StatusOr<bool> AllAgree(kernels::Device& device, const Group& group, bool own) {
  const std::array vote = {static_cast<std::byte>(own)};
  ASSIGN_OR_RETURN(const std::vector<std::byte> votes, AllGather(device, group, vote));
  return std::ranges::count(votes, std::byte{0}) == 0;
}

// Every member sends to its successor at once, as in a ring. 0 if any lacks the memory.
absl::StatusOr<double> TimeMessage(kernels::Device& device, const Group& group, int64_t bytes) {
  auto exchange = Exchange::Create(device, group, 2 * bytes, 1);
  ASSIGN_OR_RETURN(const bool fits, AllAgree(device, group, exchange.ok()));
  if (!absl::IsResourceExhausted(exchange.status())) RETURN_IF_ERROR(exchange.status());
  if (!fits) return 0;
  RETURN_IF_ERROR(device.Fill(exchange->inbox(bytes), 0, bytes));
  return BestSeconds(device, group, [&]() -> absl::Status {
    exchange->AddSend((group.rank + 1) % group.size(), exchange->inbox(bytes), bytes, 0);
    exchange->AddReceive((group.rank + group.size() - 1) % group.size(), 0, bytes);
    RETURN_IF_ERROR(exchange->Start());
    return exchange->Finish();
  });
}

// Messages grow fourfold, to 256 MiB between GPUs, and the last two give the rate. They stop sooner
// on a link so slow that a smaller one already dwarfs the latency, or when memory is short.
absl::StatusOr<Link> MeasureLink(kernels::Device& device, const Group& group) {
  constexpr double kLongEnoughSeconds = 10e-3;
  if (group.size() == 1) return Link{};
  const int64_t largest = int64_t{device.info().kind == DeviceKind::kCpu ? 1 : 256} << 20;
  TimedMessage last = {.bytes = 256};
  ASSIGN_OR_RETURN(last.seconds, TimeMessage(device, group, last.bytes));
  Link link = {.latency_seconds = last.seconds};
  for (int64_t bytes = 256 << 10; bytes <= largest; bytes *= 4) {
    ASSIGN_OR_RETURN(const double seconds, TimeMessage(device, group, bytes));
    if (seconds == 0) break;
    link.bytes = SlopeRate(last, {bytes, seconds});
    last = {bytes, seconds};
    ASSIGN_OR_RETURN(const bool brief, AllAgree(device, group, seconds < kLongEnoughSeconds));
    if (!brief) break;
  }
  return link;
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

double SlopeRate(const TimedMessage& small, const TimedMessage& large) {
  const double most = 1.5 * large.bytes / large.seconds;
  if (large.seconds <= small.seconds) return most;
  return std::min((large.bytes - small.bytes) / (large.seconds - small.seconds), most);
}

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
