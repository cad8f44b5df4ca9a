#include "ringattn/ring.h"

#include <algorithm>
#include <array>
#include <optional>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "ringattn/executor.h"
#include "ringattn/plan/sage_policy.h"
#include "ringattn/transports/connect.h"

#ifdef RINGATTN_CUDA
#include "kernels/cuda/runtime.h"
#endif

namespace ringattn {
namespace {

// What a ring shares with its attentions, so that they may be destroyed in any order.
struct Rank {
  std::unique_ptr<kernels::Device> device;
  std::unique_ptr<internal::Transport> transport;
  KernelKind weakest = KernelKind::kAuto;  // Of all the ranks' best kernels.
#ifdef RINGATTN_CUDA
  kernels::cuda::UniqueEvent handover;
#endif

  // Runs `queue_work`, whose work goes on the device's own queue, as if that queue were `stream`.
  template <typename QueueWork>
  absl::Status InOrderOn([[maybe_unused]] void* stream, QueueWork queue_work) {
#ifdef RINGATTN_CUDA
    if (device->info().kind == DeviceKind::kCuda) {
      cudaStream_t queue = kernels::cuda::Activate(*device);
      if (handover == nullptr) {
        ASSIGN_OR_RETURN(handover, kernels::cuda::CreateEvent(kernels::cuda::Timing::kOff));
      }
      RETURN_IF_CUDA_ERROR(cudaEventRecord(handover.get(), static_cast<cudaStream_t>(stream)));
      RETURN_IF_CUDA_ERROR(cudaStreamWaitEvent(queue, handover.get()));
      RETURN_IF_ERROR(queue_work());
      RETURN_IF_CUDA_ERROR(cudaEventRecord(handover.get(), queue));
      RETURN_IF_CUDA_ERROR(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), handover.get()));
      return absl::OkStatus();
    }
#endif
    return queue_work();
  }
};

struct Precision {
  bool sage = false;
  std::string obstacle;
};

class PreparedAttention final : public Attention {
 public:
  PreparedAttention(std::shared_ptr<Rank> rank, std::unique_ptr<internal::Executor> executor,
                    std::vector<TokenRange> queries, std::vector<TokenRange> keys,
                    Precision precision)
      : rank_(std::move(rank)),
        executor_(std::move(executor)),
        queries_(std::move(queries)),
        keys_(std::move(keys)),
        precision_(std::move(precision)) {}

  std::span<const TokenRange> query_shard() const override { return queries_; }
  std::span<const TokenRange> key_shard() const override { return keys_; }
  int64_t query_rows() const override { return internal::CountRows(queries_); }
  int64_t key_rows() const override { return internal::CountRows(keys_); }
  KernelKind kernel() const override { return executor_->kernel(); }
  bool sage() const override { return precision_.sage; }
  std::string_view sage_obstacle() const override { return precision_.obstacle; }

  absl::Status Run(const AttentionTensors& tensors, void* stream) override {
    return rank_->InOrderOn(stream, [&] { return executor_->Run(tensors); });
  }

 private:
  const std::shared_ptr<Rank> rank_;
  const std::unique_ptr<internal::Executor> executor_;
  const std::vector<TokenRange> queries_;
  const std::vector<TokenRange> keys_;
  const Precision precision_;
};

class ConnectedRing final : public Ring {
 public:
  explicit ConnectedRing(std::shared_ptr<Rank> rank) : rank_(std::move(rank)) {}

  absl::StatusOr<std::unique_ptr<Attention>> Prepare(const AttentionSpec& given,
                                                     const AttentionOptions& options) override {
    RETURN_IF_ERROR(Validate(given));
    const std::optional<std::string> obstacle =
        given.sage ? internal::SageObstacle(given, *given.sage,
                                            kernels::LaterKernel(options.kernel, rank_->weakest))
                   : std::nullopt;
    AttentionSpec possible = given;
    if (obstacle) possible.sage.reset();
    ASSIGN_OR_RETURN(const internal::ValidSpec spec,
                     internal::ValidSpec::From(std::move(possible)));
    internal::Transport& transport = *rank_->transport;
    internal::Group group = {.transport = &transport, .rank = transport.rank()};
    while (group.size() < transport.size()) group.members.push_back(group.size());
    const internal::Layout layout = ChooseLayout(spec, group.size(), options.strategy);
    ASSIGN_OR_RETURN(
        std::unique_ptr<internal::Executor> executor,
        internal::Executor::Create(*rank_->device, group, spec, layout,
                                   {.kernel = options.kernel, .strided = options.strided}));
    return std::make_unique<PreparedAttention>(
        rank_, std::move(executor), ShardOf(spec->lengths, layout, group.rank),
        ShardOf(spec->kv_lengths, layout, group.rank),
        Precision{spec->sage.has_value(), obstacle.value_or("")});
  }

  absl::Status Wait() override { return rank_->transport->Drain(); }
  void Abort() override { rank_->transport->Abort(); }

 private:
  const std::shared_ptr<Rank> rank_;
};

// Opens the current GPU or the CPU, with an equal share for each rank that uses the same one.
absl::StatusOr<std::unique_ptr<kernels::Device>> OpenShare(
    const RingOptions& options, const internal::TransportOptions& ranks) {
  kernels::DeviceOptions device = {.kind = options.device, .memory_budget = options.memory_budget};
  std::array<char, 32> bus = {};
#ifdef RINGATTN_CUDA
  // If either call fails, OpenDevice says why.
  if (device.kind == DeviceKind::kCuda && cudaGetDevice(&device.ordinal) == cudaSuccess) {
    cudaDeviceGetPCIBusId(bus.data(), bus.size(), device.ordinal);
  }
#endif
  const std::string place = absl::StrCat(internal::HostName(), " ", bus.data());
  ASSIGN_OR_RETURN(const std::vector<std::string> places, Meet(ranks, place));
  device.sharers = static_cast<int>(std::count(places.begin(), places.end(), place));
  return kernels::OpenDevice(device);
}

// Collective. The last, in the order of dispatch, of the ranks' best kernels.
absl::StatusOr<KernelKind> WeakestKernel(const kernels::DeviceInfo& own,
                                         const internal::TransportOptions& ranks) {
  const KernelKind best =
      kernels::ChooseKernel(own, DType::kF16, KernelKind::kAuto).value_or(KernelKind::kCpu);
  ASSIGN_OR_RETURN(const std::vector<std::string> names, Meet(ranks, std::string(Name(best))));
  KernelKind weakest = best;
  for (const kernels::KernelCapabilities& kernel : kernels::KernelTable()) {
    if (std::ranges::count(names, Name(kernel.kind)) > 0) weakest = kernel.kind;
  }
  return weakest;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Ring>> Ring::Connect(int rank, int size,
                                                    const Rendezvous& rendezvous,
                                                    const RingOptions& options) {
  internal::TransportOptions ranks = {
      .kind = options.transport, .rank = rank, .size = size, .rendezvous = rendezvous};
  // Peer-copy sets aside much of the GPU's memory, which the caller's program may want.
  if (options.device == DeviceKind::kCuda && ranks.kind == TransportKind::kAuto) {
    ranks.kind = TransportKind::kNccl;
  }
  RETURN_IF_ERROR(CheckRanks(ranks));
  absl::StatusOr<std::unique_ptr<kernels::Device>> device = OpenShare(options, ranks);

  // A rank with no device gives no host, so that all fail together.
  const std::string host = absl::StrCat(internal::HostName(), " ");
  ASSIGN_OR_RETURN(const std::vector<std::string> hosts, Meet(ranks, device.ok() ? host : ""));
  RETURN_IF_ERROR(device.status());
  if (const auto failed = std::find(hosts.begin(), hosts.end(), ""); failed != hosts.end()) {
    return absl::UnavailableError(
        absl::StrCat("rank ", failed - hosts.begin(), " could not open its device"));
  }
  if (!options.address.empty()) {
    ranks.address = options.address;
  } else if (std::count(hosts.begin(), hosts.end(), host) < size) {
    ranks.address = internal::HostName();
  }

  auto own = std::make_shared<Rank>();
  own->device = *std::move(device);
  ASSIGN_OR_RETURN(own->weakest, WeakestKernel(own->device->info(), ranks));
  ASSIGN_OR_RETURN(own->transport, internal::Connect(*own->device, ranks));
  return std::make_unique<ConnectedRing>(std::move(own));
}

}  // namespace ringattn
