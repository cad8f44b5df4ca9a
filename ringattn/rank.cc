#include "ringattn/rank.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "ringattn/plan/sage_policy.h"
#include "ringattn/plan/workspace.h"
#include "ringattn/rates.h"
#include "ringattn/transports/connect.h"

#ifdef RINGATTN_CUDA
#include "base/host_name.h"
#include "kernels/cuda/device.h"
#endif

namespace ringattn::internal {
namespace {

// Opens the current GPU or the CPU, with an equal share for each rank that uses the same one.
absl::StatusOr<std::unique_ptr<kernels::Device>> OpenShare(const RingOptions& options,
                                                           const TransportOptions& ranks,
                                                           int threads) {
  kernels::DeviceOptions device = {
      .kind = options.device, .threads = threads, .memory_budget = options.memory_budget};
  std::array<char, 32> bus = {};
#ifdef RINGATTN_CUDA
  // If either call fails, OpenDevice says why.
  if (device.kind == DeviceKind::kCuda && cudaGetDevice(&device.ordinal) == cudaSuccess) {
    cudaDeviceGetPCIBusId(bus.data(), bus.size(), device.ordinal);
  }
#endif
  const std::string place = absl::StrCat(HostName(), " ", bus.data());
  ASSIGN_OR_RETURN(const std::vector<std::string> places, Meet(ranks, place));
  device.sharers = static_cast<int>(std::count(places.begin(), places.end(), place));
  return kernels::OpenDevice(device);
}

// Collective. The last, in the order of dispatch, of the ranks' best kernels.
absl::StatusOr<KernelKind> WeakestKernel(const kernels::DeviceInfo& own,
                                         const TransportOptions& ranks) {
  const KernelKind best =
      kernels::ChooseKernel(own, DType::kF16, KernelKind::kAuto).value_or(KernelKind::kCpu);
  ASSIGN_OR_RETURN(const std::vector<std::string> names, Meet(ranks, std::string(Name(best))));
  KernelKind weakest = best;
  for (const kernels::KernelCapabilities& kernel : kernels::KernelTable()) {
    if (std::ranges::count(names, Name(kernel.kind)) > 0) weakest = kernel.kind;
  }
  return weakest;
}

std::shared_ptr<const Shards> ShardsOf(const ValidSpec& spec, const Layout& layout) {
  if (layout.shards) return layout.shards;
  auto shards = std::make_shared<Shards>();
  for (int rank = 0; rank < layout.mesh.ranks(); ++rank) {
    shards->queries.push_back(ShardOf(spec, Side::kQuery, layout, rank));
    shards->keys.push_back(ShardOf(spec, Side::kKey, layout, rank));
  }
  return shards;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Rank>> Rank::Connect(TransportOptions ranks,
                                                    const RingOptions& options, int threads) {
  ranks.kind = options.transport;
  // Peer-copy sets aside much of the GPU's memory, which the caller's program may want.
  if (options.device == DeviceKind::kCuda && ranks.kind == TransportKind::kAuto) {
    ranks.kind = TransportKind::kNccl;
  }
  RETURN_IF_ERROR(CheckRanks(ranks));
  absl::StatusOr<std::unique_ptr<kernels::Device>> device = OpenShare(options, ranks, threads);

  // A rank with no device gives no host, so that all fail together.
  const std::string host = absl::StrCat(HostName(), " ");
  ASSIGN_OR_RETURN(const std::vector<std::string> hosts, Meet(ranks, device.ok() ? host : ""));
  RETURN_IF_ERROR(device.status());
  if (const auto failed = std::find(hosts.begin(), hosts.end(), ""); failed != hosts.end()) {
    return absl::UnavailableError(
        absl::StrCat("rank ", failed - hosts.begin(), " could not open its device"));
  }
  if (!options.address.empty()) {
    ranks.address = options.address;
  } else if (std::count(hosts.begin(), hosts.end(), host) < ranks.size) {
    ranks.address = HostName();
  }

  auto own = std::make_unique<Rank>();
  own->device_ = *std::move(device);
  own->hosts_ = hosts;
  ASSIGN_OR_RETURN(own->weakest_, WeakestKernel(own->device_->info(), ranks));
  ASSIGN_OR_RETURN(own->transport_, internal::Connect(*own->device_, ranks));
  return own;
}

absl::StatusOr<std::unique_ptr<Rank>> Rank::Alone(const RingOptions& options, int threads) {
  auto own = std::make_unique<Rank>();
  ASSIGN_OR_RETURN(own->device_, OpenShare(options, {}, threads));
  ASSIGN_OR_RETURN(own->weakest_, WeakestKernel(own->device_->info(), {}));
  return own;
}

Group Rank::group() const {
  if (transport_ == nullptr) return {};
  Group group = {.transport = transport_.get(), .rank = transport_->rank()};
  while (group.size() < transport_->size()) group.members.push_back(group.size());
  return group;
}

absl::Status Rank::MeasureRates() {
  if (group().size() == 1) return absl::OkStatus();
  struct Report {
    Hardware rates;
    int64_t budget;
  };
  Report own = {.budget = device_->memory_budget()};
  ASSIGN_OR_RETURN(own.rates, internal::MeasureRates(*device_, *transport_, hosts_));
  ASSIGN_OR_RETURN(const std::vector<std::byte> all,
                   AllGather(*device_, group(), std::as_bytes(std::span(&own, 1))));
  slowest_ = own.rates;
  least_budget_ = own.budget;
  for (size_t at = 0; at < all.size(); at += sizeof(Report)) {
    Report other;
    std::memcpy(&other, &all[at], sizeof other);
    for (const auto rate : {&Hardware::flops, &Hardware::f32_flops, &Hardware::node_bytes,
                            &Hardware::network_bytes}) {
      slowest_.*rate = std::min(slowest_.*rate, other.rates.*rate);
    }
    slowest_.ranks_per_node = std::min(slowest_.ranks_per_node, other.rates.ranks_per_node);
    slowest_.latency_seconds = std::max(slowest_.latency_seconds, other.rates.latency_seconds);
    least_budget_ = std::min(least_budget_, other.budget);
  }
#ifdef RINGATTN_CUDA
  if (device_->info().kind == DeviceKind::kCuda) return kernels::cuda::ReleaseSpareMemory(*device_);
#endif
  return absl::OkStatus();
}

// Ranks must decide alike, so what each has allocated cannot count. Half is left for that.
bool Rank::Fits(const ValidSpec& spec, const Layout& layout, bool strided) const {
  const int64_t fixed = transport_->fixed_inbox_bytes();
  if (fixed > 0 && InboxBytes(spec, layout, device_->info().kind) > least_budget_ / 4) return false;
  const auto fewer_rows = [](const auto& a, const auto& b) { return CountRows(a) < CountRows(b); };
  for (const auto* shards : {&layout.shards->queries, &layout.shards->keys}) {
    const auto fullest = std::max_element(shards->begin(), shards->end(), fewer_rows);
    const auto rank = static_cast<int>(fullest - shards->begin());
    if (ExecutorBytes(spec, layout, rank, strided) > least_budget_ / 2) return false;
  }
  return true;
}

absl::StatusOr<Layout> Rank::Place(const ValidSpec& spec, const AttentionOptions& options) const {
  const int ranks = group().size();
  std::shared_ptr<const Shards> shards;
  if (options.shards) {
    ASSIGN_OR_RETURN(shards, CheckShards(spec, ranks, *options.shards));
  }
  Layout layout = ChooseLayout(spec, ranks, options.strategy, std::move(shards));
  if (options.strategy != Strategy::kAuto || !CanEstimate(slowest_, spec->dtype, ranks)) {
    return layout;
  }
  // Every mesh keeps the ring's shards, so that a caller's tokens do not move with measured rates.
  for (const Estimate& estimate :
       EstimateStrategies({spec}, slowest_, ranks, Strategy::kAuto, ShardsOf(spec, layout))) {
    if (estimate.layout.mesh == layout.mesh) break;
    if (Fits(spec, estimate.layout, options.strided)) return estimate.layout;
  }
  return layout;
}

absl::StatusOr<PreparedJob> Rank::Prepare(const AttentionSpec& given,
                                          const AttentionOptions& options) {
  RETURN_IF_ERROR(Validate(given));
  const std::optional<std::string> obstacle =
      given.sage ? SageObstacle(given, *given.sage, kernels::LaterKernel(options.kernel, weakest_))
                 : std::nullopt;
  AttentionSpec possible = given;
  if (obstacle) possible.sage.reset();
  ASSIGN_OR_RETURN(const ValidSpec spec, ValidSpec::From(std::move(possible)));
  ASSIGN_OR_RETURN(const Layout layout, Place(spec, options));
  PreparedJob job = {.strategy = layout.mesh.strategy(),
                     .queries = ShardOf(spec, Side::kQuery, layout, group().rank),
                     .keys = ShardOf(spec, Side::kKey, layout, group().rank),
                     .sage = spec->sage.has_value(),
                     .sage_obstacle = obstacle.value_or("")};
  ASSIGN_OR_RETURN(job.executor,
                   Executor::Create(*device_, group(), spec, layout,
                                    {.kernel = options.kernel, .strided = options.strided}));
  return job;
}

}  // namespace ringattn::internal
