// The GPU transport for any link: grouped NCCL sends and receives on a non-blocking communicator.
#include <nccl.h>

#include <cstring>
#include <set>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "base/host_name.h"
#include "kernels/cuda/runtime.h"
#include "ringattn/transports/connect.h"
#include "ringattn/transports/shared_gpu.h"
#include "ringattn/transports/transfer_stream.h"

namespace ringattn::internal {
namespace {

constexpr absl::Duration kWatchPeriod = absl::Milliseconds(50);

absl::Status ToStatus(ncclResult_t result, const char* what) {
  if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat(
      "NCCL could not ", what, ": ", ncclGetErrorString(result), ". ", ncclGetLastError(nullptr)));
}

// Whether some ranks share a GPU.
absl::StatusOr<bool> AllowSharedGpus(const kernels::Device& device,
                                     const TransportOptions& options) {
  ASSIGN_OR_RETURN(const std::vector<std::string> gpus, Meet(options, device.info().uuid));
  ASSIGN_OR_RETURN(const std::vector<std::string> hosts, Meet(options, HostName()));
  if (std::set(gpus.begin(), gpus.end()).size() == gpus.size()) return false;
  PoseAsOwnHost(std::set(hosts.begin(), hosts.end()).size() == 1);
  return true;
}

ncclConfig_t Configure([[maybe_unused]] bool shared_gpus) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
  // NCCL 2.28 gives a peer on the network two channels, and one in a large job. A ring sends all to
  // one peer, and later versions count four to fill 400 Gb/s. NCCL_NCHANNELS_PER_NET_PEER wins.
  int version = 0;
  ncclGetVersion(&version);
  if (version < NCCL_VERSION(2, 29, 0) && !shared_gpus) config.nChannelsPerNetPeer = 4;
#endif
  return config;
}

absl::StatusOr<ncclUniqueId> ShareUniqueId(const TransportOptions& options) {
  ncclUniqueId id = {};
  absl::Status created;
  std::string own;
  if (options.rank == 0) {
    created = ToStatus(ncclGetUniqueId(&id), "start");
    if (created.ok()) own.assign(id.internal, sizeof(id.internal));
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> all, Meet(options, own));
  RETURN_IF_ERROR(created);
  if (all[0].size() != sizeof(id.internal)) {
    return absl::UnavailableError("rank 0 could not start NCCL");
  }
  std::memcpy(id.internal, all[0].data(), sizeof(id.internal));
  return id;
}

// The thread that queues work may be stuck in a CUDA call behind an exchange that will never end,
// and ncclCommAbort blocks. So a watchdog thread aborts the communicator after any failure.
class NcclTransport final : public WatchedTransport {
 public:
  NcclTransport(kernels::Device& device, TransferStream stream, const TransportOptions& options)
      : device_(device),
        stream_(std::move(stream)),
        rank_(options.rank),
        size_(options.size),
        before_abort_(options.before_abort) {}

  ~NcclTransport() override {
    kernels::cuda::Activate(device_);
    if (cudaStreamQuery(stream_.get()) != cudaSuccess) Abort();
    {
      const absl::MutexLock lock(&state_mutex_);
      closing_ = true;
    }
    if (watchdog_.joinable()) watchdog_.join();
    const absl::MutexLock lock(&comm_mutex_);
    // Unlike an abort, this delivers what a network still holds of the last sends.
    if (comm_ != nullptr) ncclCommDestroy(comm_);
  }

  absl::Status Connect(const ncclUniqueId& id, ncclConfig_t config,
                       const TransportOptions& options) {
    const std::stop_callback on_stop(options.stop, [this] { Abort(); });
    SetDeadline(absl::Now() + absl::FromChrono(options.connect_timeout));
    {
      const absl::MutexLock lock(&comm_mutex_);
      kernels::cuda::Activate(device_);
      Note(ToStatus(ncclCommInitRankConfig(&comm_, size_, id, rank_, &config), "connect"))
          .IgnoreError();
    }
    watchdog_ = std::thread([this] { Watch(); });
    RETURN_IF_ERROR(Note(AwaitCall(std::chrono::milliseconds(1))));
    RETURN_IF_ERROR(Note(GreetPeers()));
    SetDeadline(absl::InfiniteFuture());
    return absl::OkStatus();
  }

  TransportKind kind() const override { return TransportKind::kNccl; }
  int rank() const override { return rank_; }
  int size() const override { return size_; }

  absl::StatusOr<kernels::Buffer> ReserveInbox(int64_t bytes) override {
    return device_.AllocateWorkspace(bytes);
  }

  absl::Status Start(std::span<const Send> sends, std::span<const Receive> receives) override {
    RETURN_IF_ERROR(Note(stream_.Fork()));
    MarkBegin(receives, stream_.get());
    RETURN_IF_ERROR(Note(stream_.TakeLead()));
    RETURN_IF_ERROR(Note(Post(sends, receives)));
    // Until the call completes, the transfer may not be on the stream. An event recorded sooner
    // would let the next kernel read stale keys.
    RETURN_IF_ERROR(Note(AwaitCall(std::chrono::microseconds(0))));
    MarkEnd(stream_.get());
    return Note(stream_.Seal());
  }

  absl::Status Finish() override { return Note(stream_.Join()); }

  absl::Status Drain() override {
    absl::Status status = stream_.Synchronize();
    status.Update(Poll().status());
    return Note(status);
  }

  void Abort() override { Note(TransportAborted()).IgnoreError(); }

  absl::Status failure() override { return Note(absl::OkStatus()); }

 private:
  // NCCL connects two ranks at their first message, which must not be in the middle of a job.
  absl::Status GreetPeers() {
    constexpr int64_t kBytes = 256;
    ASSIGN_OR_RETURN(const kernels::Buffer buffer, device_.Allocate((size_ + 1) * kBytes));
    RETURN_IF_ERROR(device_.Fill(buffer.data(), 0, buffer.size()));
    std::vector<Send> sends;
    std::vector<Receive> receives;
    for (int peer = 0; peer < size_; ++peer) {
      sends.push_back({peer, buffer.data() + size_ * kBytes, kBytes});
      receives.push_back({peer, buffer.data() + peer * kBytes, kBytes});
    }
    RETURN_IF_ERROR(Start(sends, receives));
    RETURN_IF_ERROR(Finish());
    return Drain();
  }

  absl::Status Post(std::span<const Send> sends, std::span<const Receive> receives) {
    const absl::MutexLock lock(&comm_mutex_);
    if (comm_ == nullptr) return TransportAborted();
    RETURN_IF_ERROR(ToStatus(ncclGroupStart(), "send"));
    absl::Status status;
    for (const Send& send : sends) {
      status.Update(ToStatus(
          ncclSend(send.data, send.bytes, ncclUint8, send.peer, comm_, stream_.get()), "send"));
    }
    for (const Receive& receive : receives) {
      status.Update(ToStatus(
          ncclRecv(receive.data, receive.bytes, ncclUint8, receive.peer, comm_, stream_.get()),
          "receive"));
    }
    status.Update(ToStatus(ncclGroupEnd(), "send"));
    return status;
  }

  // Whether the last call has completed.
  absl::StatusOr<bool> Poll() {
    RETURN_IF_ERROR(Note(absl::OkStatus()));
    const absl::MutexLock lock(&comm_mutex_);
    if (comm_ == nullptr) return TransportAborted();
    ncclResult_t state = ncclSuccess;
    RETURN_IF_ERROR(ToStatus(ncclCommGetAsyncError(comm_, &state), "report its state"));
    RETURN_IF_ERROR(ToStatus(state, "reach a peer"));
    return state == ncclSuccess;
  }

  absl::Status AwaitCall(std::chrono::microseconds pause) {
    while (true) {
      ASSIGN_OR_RETURN(const bool done, Poll());
      if (done) return absl::OkStatus();
      std::this_thread::sleep_for(pause);
      std::this_thread::yield();
    }
  }

  // The first failure, which may be `status`.
  absl::Status Note(const absl::Status& status) {
    const absl::MutexLock lock(&state_mutex_);
    failure_.Update(status);
    return failure_;
  }

  void SetDeadline(absl::Time deadline) {
    const absl::MutexLock lock(&state_mutex_);
    deadline_ = deadline;
  }

  bool Ending() const ABSL_SHARED_LOCKS_REQUIRED(state_mutex_) {
    return closing_ || !failure_.ok();
  }

  void Watch() {
    kernels::cuda::Activate(device_);
    while (Note(Poll().status()).ok()) {
      const absl::MutexLock lock(&state_mutex_);
      state_mutex_.AwaitWithTimeout(absl::Condition(this, &NcclTransport::Ending), kWatchPeriod);
      if (absl::Now() > deadline_) {
        failure_.Update(absl::DeadlineExceededError("NCCL did not connect the ranks in time"));
      }
      if (closing_ && failure_.ok()) return;
    }
    if (before_abort_) before_abort_();
    const absl::MutexLock lock(&comm_mutex_);
    if (comm_ != nullptr) ncclCommAbort(std::exchange(comm_, nullptr));
  }

  kernels::Device& device_;
  TransferStream stream_;
  const int rank_;
  const int size_;
  const std::function<void()> before_abort_;

  absl::Mutex comm_mutex_;
  ncclComm_t comm_ ABSL_GUARDED_BY(comm_mutex_) = nullptr;

  absl::Mutex state_mutex_;  // Never held across a call into NCCL or CUDA.
  absl::Status failure_ ABSL_GUARDED_BY(state_mutex_);
  absl::Time deadline_ ABSL_GUARDED_BY(state_mutex_) = absl::InfiniteFuture();
  bool closing_ ABSL_GUARDED_BY(state_mutex_) = false;

  std::thread watchdog_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<WatchedTransport>> ConnectNccl(kernels::Device& device,
                                                              const TransportOptions& options) {
  ASSIGN_OR_RETURN(const bool shared_gpus, AllowSharedGpus(device, options));
  ASSIGN_OR_RETURN(TransferStream stream, TransferStream::Create(device));
  ASSIGN_OR_RETURN(const ncclUniqueId id, ShareUniqueId(options));
  auto transport = std::make_unique<NcclTransport>(device, std::move(stream), options);
  RETURN_IF_ERROR(transport->Connect(id, Configure(shared_gpus), options));
  return transport;
}

}  // namespace ringattn::internal
