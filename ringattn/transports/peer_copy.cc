// The GPU transport within a node: copy engines write straight into a peer's inbox.
//
// Two counters order each pair of ranks, and only streams write them and wait for them. The
// receiver raises `ready` in the sender's signals, once its earlier kernels have let go of the
// inbox. The sender waits for that, copies, and raises `done` in the receiver's. Any pair that
// cannot share memory, or that loses a trial copy when connecting, goes through NCCL.
#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <random>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "base/host_name.h"
#include "kernels/cuda/narrow_copy.h"
#include "kernels/cuda/runtime.h"
#include "ringattn/transports/connect.h"
#include "ringattn/transports/links.h"
#include "ringattn/transports/shared_inbox.h"
#include "ringattn/transports/transfer_stream.h"

namespace ringattn::internal {
namespace {

// A rank's signals.
constexpr int kAborted = 0;
constexpr int Ready(int receiver) { return 1 + 2 * receiver; }
constexpr int Done(int sender) { return 2 + 2 * sender; }
constexpr int CountSignals(int ranks) { return 1 + 2 * ranks; }

// Every inbox begins with room for one trial copy from each rank.
constexpr int64_t kTrialBytes = 32 << 10;

std::vector<uint64_t> TrialData(uint64_t seed) {
  std::vector<uint64_t> data(kTrialBytes / sizeof(uint64_t));
  std::ranges::generate(data, std::mt19937_64(seed));
  return data;
}

// What a rank has found of the copies from each other rank, as one character for each.
constexpr char kArrived = '1';
constexpr char kNotTried = '0';
constexpr char kLost = 'x';

// cuStreamWriteValue32 or cuStreamWaitValue32. With no flags, a write follows all earlier writes of
// its stream, and a wait ends once the word has reached the value, counting cyclically.
class StreamOperation {
 public:
  absl::Status Find(const char* name) {
    ASSIGN_OR_RETURN(void* function, kernels::cuda::DriverEntryPoint(name, 12000));
    name_ = name;
    function_ = reinterpret_cast<Function>(function);
    return absl::OkStatus();
  }

  absl::Status operator()(cudaStream_t stream, uintptr_t address, uint32_t value) const {
    const CUresult result = function_(stream, address, value, 0);
    if (result == CUDA_SUCCESS) return absl::OkStatus();
    return absl::InternalError(absl::StrCat(name_, " failed with CUDA driver error ", result));
  }

 private:
  using Function = CUresult (*)(CUstream, CUdeviceptr, cuuint32_t, unsigned);

  const char* name_ = nullptr;
  Function function_ = nullptr;
};

// Copies that may run in any order.
class CopyBatch {
 public:
  bool empty() const { return bytes_.empty(); }

  void Clear() {
    to_.clear();
    from_.clear();
    bytes_.clear();
  }

  void Add(void* to, const void* from, size_t bytes) {
    to_.push_back(to);
    from_.push_back(from);
    bytes_.push_back(bytes);
  }

  absl::Status Queue(cudaStream_t stream) const {
#if CUDART_VERSION >= 13000
    // Asks for copy engines: a kernel would wait for a free SM.
    cudaMemcpyAttributes attributes = {};
    attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
    attributes.flags = cudaMemcpyFlagPreferOverlapWithCompute;
    size_t first = 0;
    RETURN_IF_CUDA_ERROR(cudaMemcpyBatchAsync(to_.data(), from_.data(), bytes_.data(),
                                              bytes_.size(), &attributes, &first, 1, stream));
#else
    for (size_t i = 0; i < bytes_.size(); ++i) {
      RETURN_IF_CUDA_ERROR(cudaMemcpyAsync(to_[i], from_[i], bytes_[i], cudaMemcpyDefault, stream));
    }
#endif
    return absl::OkStatus();
  }

 private:
  std::vector<void*> to_;
  std::vector<const void*> from_;
  std::vector<size_t> bytes_;
};

class PeerCopyTransport final : public MixedTransport {
 public:
  PeerCopyTransport(kernels::Device& device, TransferStream stream, int rank, int size)
      : device_(device), stream_(std::move(stream)), rank_(rank), peers_(size) {}

  ~PeerCopyTransport() override {
    kernels::cuda::Activate(device_);
    if (!watchdog_.joinable()) return;
    if (cudaStreamQuery(stream_.get()) != cudaSuccess) Abort();
    cudaStreamSynchronize(stream_.get());
    closing_.Notify();
    watchdog_.join();
  }

  // False if the kind is `auto` and NCCL would serve as well, or alone. All ranks agree.
  absl::StatusOr<bool> Connect(const TransportOptions& options) {
    // Once all have come, live peers have let go of the last epoch's inbox, so it can make room.
    RETURN_IF_ERROR(Meet(options, "").status());
    const absl::Status created = CreateInbox(options.inbox_bytes);
    ASSIGN_OR_RETURN(const std::vector<std::string> addresses,
                     Meet(options, created.ok() ? own().address() : ""));
    const bool optional = options.kind == TransportKind::kAuto;
    if (optional && std::ranges::count(addresses, "") > 0) return false;
    RETURN_IF_ERROR(created);
    ImportPeers(addresses);
    ASSIGN_OR_RETURN(const std::vector<std::string> trials, TryCopies(options));
    own().Unlink();

    bool all_direct = true;
    bool any_direct = size() == 1;
    for (int peer = 0; peer < size(); ++peer) {
      if (addresses[peer].empty() || std::ssize(trials[peer]) != size()) {
        return absl::UnavailableError(absl::StrCat("rank ", peer, " could not start peer-copy"));
      }
    }
    for (int a = 0; a < size(); ++a) {
      for (int b = 0; b < size(); ++b) {
        const bool direct = trials[a][b] == kArrived && trials[b][a] == kArrived;
        if (a == rank_ && !direct) peers_[b].inbox.reset();
        all_direct = all_direct && direct;
        any_direct = any_direct || (direct && a != b);
      }
    }
    if (optional && !any_direct) return false;
    if (!all_direct) {
      ASSIGN_OR_RETURN(remote_, ConnectNccl(device_, options));
    }
    watchdog_ = std::thread([this] { Watch(); });
    return true;
  }

  TransportKind kind() const override { return TransportKind::kPeerCopy; }
  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(peers_.size()); }

  TransportKind KindTo(int peer) const override {
    return peers_[peer].inbox != nullptr ? TransportKind::kPeerCopy : TransportKind::kNccl;
  }

  int64_t fixed_inbox_bytes() const override { return size() == 1 ? 0 : own().size(); }

  absl::StatusOr<kernels::Buffer> ReserveInbox(int64_t bytes) override {
    if (size() == 1) return device_.Allocate(bytes);
    if (bytes <= own().size()) return kernels::Buffer(own().data(), bytes, [](void*) {});
    return absl::ResourceExhaustedError(
        absl::StrCat("the job receives into ", bytes, " bytes, but peer-copy's inbox has ",
                     own().size(), ". Use more ranks, or the nccl transport"));
  }

  absl::Status Start(std::span<const Send> sends, std::span<const Receive> receives) override {
    RETURN_IF_ERROR(Note(absl::OkStatus()));
    Separate(sends, direct_sends_, remote_sends_);
    Separate(receives, direct_receives_, remote_receives_);
    RETURN_IF_ERROR(Note(StartDirect()));
    return UsesRemote() ? Note(remote_->Start(remote_sends_, remote_receives_)) : absl::OkStatus();
  }

  absl::Status Finish() override {
    absl::Status status = stream_.Join();
    if (UsesRemote()) status.Update(remote_->Finish());
    return Note(status);
  }

  absl::Status Drain() override {
    absl::Status status = stream_.Synchronize();
    if (remote_ != nullptr) status.Update(remote_->Drain());
    return Note(status);
  }

  void Abort() override { Note(TransportAborted()).IgnoreError(); }

  void Observe(Timeline* timeline) override {
    Transport::Observe(timeline);
    if (remote_ != nullptr) remote_->Observe(timeline);
  }

 private:
  struct Peer {
    std::unique_ptr<SharedInbox> inbox;  // Null for a peer that only NCCL reaches.
    std::atomic<uint32_t> sent = 0;      // Exchanges queued so far, each way.
    std::atomic<uint32_t> received = 0;
  };

  SharedInbox& own() const { return *peers_[rank_].inbox; }
  bool UsesRemote() const { return !remote_sends_.empty() || !remote_receives_.empty(); }

  // A model's resident weights may leave less than the usual quarter.
  int64_t DefaultInboxBytes() {
    const int64_t budget = device_.memory_budget();
    return device_.Charge(budget / 4).ok() ? budget / 4 : (budget - device_.allocated_bytes()) / 2;
  }

  absl::Status CreateInbox(int64_t bytes) {
    if (bytes <= 0 && size() > 1) bytes = DefaultInboxBytes();
    if (size() == 1) bytes = 0;  // With no peer, any memory can be an inbox.
    bytes = std::max(bytes, size() * kTrialBytes);
    kernels::cuda::Activate(device_);
    SharedInbox::FreeRetired();
    RETURN_IF_ERROR(write_.Find("cuStreamWriteValue32"));
    RETURN_IF_ERROR(wait_.Find("cuStreamWaitValue32"));
    ASSIGN_OR_RETURN(charge_, device_.Charge(bytes));
    ASSIGN_OR_RETURN(peers_[rank_].inbox, SharedInbox::Create(bytes, CountSignals(size())));
    return absl::OkStatus();
  }

  void ImportPeers(const std::vector<std::string>& addresses) {
    for (int peer = 0; peer < size() && !PeerCopiesDisabled(); ++peer) {
      if (peer == rank_) continue;
      peers_[peer].inbox = SharedInbox::Import(addresses[peer]).value_or(nullptr);
    }
  }

  // Collective. An inbox that opens may still not get what is copied to it: an IOMMU can drop that
  // without an error. So each rank sends random data, and the result has what each has found.
  absl::StatusOr<std::vector<std::string>> TryCopies(const TransportOptions& options) {
    const uint64_t seed = std::random_device()();
    const absl::Status sent = SendTrials(seed);
    std::string offer;
    for (const Peer& peer : peers_) offer.push_back(peer.inbox != nullptr ? kArrived : kNotTried);
    ASSIGN_OR_RETURN(const std::vector<std::string> offers,
                     Meet(options, sent.ok() ? absl::StrCat(offer, seed) : ""));
    const absl::StatusOr<std::string> found = CheckTrials(offers);
    ASSIGN_OR_RETURN(std::vector<std::string> trials,
                     Meet(options, sent.ok() ? found.value_or("") : ""));
    ASSIGN_OR_RETURN(const std::vector<std::string> hosts, Meet(options, HostName()));
    RETURN_IF_ERROR(sent);
    RETURN_IF_ERROR(found.status());
    for (int peer = 0; peer < size(); ++peer) {
      if (hosts[peer] == hosts[rank_] && trials[peer].find(kLost) != std::string::npos) {
        NoteLostPeerCopies();
      }
    }
    return trials;
  }

  absl::Status SendTrials(uint64_t seed) {
    const int64_t offset = rank_ * kTrialBytes;
    RETURN_IF_ERROR(device_.Upload(own().data() + offset, TrialData(seed).data(), kTrialBytes));
    RETURN_IF_ERROR(device_.Synchronize());
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank_ || peers_[peer].inbox == nullptr) continue;
      batch_.Clear();
      batch_.Add(peers_[peer].inbox->data() + offset, own().data() + offset, kTrialBytes);
      RETURN_IF_ERROR(batch_.Queue(stream_.get()));
    }
    return stream_.Synchronize();
  }

  // An offer has a character for each rank, which says whether it was sent to, and then the seed.
  absl::StatusOr<std::string> CheckTrials(const std::vector<std::string>& offers) {
    std::string found(size(), kNotTried);
    std::vector<uint64_t> data(kTrialBytes / sizeof(uint64_t));
    for (int peer = 0; peer < size(); ++peer) {
      const std::string& offer = offers[peer];
      uint64_t seed = 0;
      if (std::ssize(offer) <= size() || offer[rank_] == kNotTried ||
          !absl::SimpleAtoi(offer.substr(size()), &seed)) {
        continue;
      }
      RETURN_IF_ERROR(
          device_.Download(data.data(), own().data() + peer * kTrialBytes, kTrialBytes));
      found[peer] = data == TrialData(seed) ? kArrived : kLost;
    }
    return found;
  }

  template <typename Message>
  void Separate(std::span<const Message> all, std::vector<Message>& direct,
                std::vector<Message>& remote) const {
    direct.clear();
    remote.clear();
    for (const Message& message : all) {
      (peers_[message.peer].inbox != nullptr ? direct : remote).push_back(message);
    }
  }

  // Every rank raises all its `ready` counters before it waits for any, so none can deadlock.
  absl::Status StartDirect() {
    RETURN_IF_ERROR(stream_.Fork());
    MarkBegin(direct_receives_, stream_.get());
    RETURN_IF_ERROR(SendToSelf());
    for (int peer = 0; peer < size(); ++peer) {
      if (!ReceivesFrom(peer)) continue;
      RETURN_IF_ERROR(write_(stream_.get(), peers_[peer].inbox->DeviceAddress(Ready(rank_)),
                             ++peers_[peer].received));
    }
    // Each rank begins with its successor, so an all-to-all does not crowd one link.
    for (int hop = 1; hop < size(); ++hop) RETURN_IF_ERROR(SendTo((rank_ + hop) % size()));
    for (int peer = 0; peer < size(); ++peer) {
      if (!ReceivesFrom(peer)) continue;
      RETURN_IF_ERROR(wait_(stream_.get(), own().DeviceAddress(Done(peer)), peers_[peer].received));
    }
    MarkEnd(stream_.get());
    return stream_.Seal();
  }

  bool ReceivesFrom(int peer) const {
    return peer != rank_ &&
           std::any_of(direct_receives_.begin(), direct_receives_.end(),
                       [&](const Receive& receive) { return receive.peer == peer; });
  }

  // Only a ring share does this. The stream's own order suffices, but within one GPU the driver
  // copies with a kernel, which must start before attention fills the card.
  absl::Status SendToSelf() {
    own_copies_.clear();
    auto receive = direct_receives_.begin();
    for (const Send& send : direct_sends_) {
      if (send.peer != rank_) continue;
      while (receive->peer != rank_) ++receive;
      own_copies_.push_back({receive++->data, send.data, static_cast<size_t>(send.bytes)});
    }
    if (own_copies_.empty()) return absl::OkStatus();
    RETURN_IF_ERROR(stream_.TakeLead());
    if (FitsNarrowCopy(own_copies_)) {
      RETURN_IF_CUDA_ERROR(
          LaunchNarrowCopy(own_copies_, device_.info().compute_capability, stream_.get()));
      return absl::OkStatus();
    }
    batch_.Clear();
    for (const auto& copy : own_copies_) batch_.Add(copy.to, copy.from, copy.bytes);
    return batch_.Queue(stream_.get());
  }

  absl::Status SendTo(int peer) {
    const SharedInbox* inbox = peers_[peer].inbox.get();
    batch_.Clear();
    for (const Send& send : direct_sends_) {
      if (send.peer != peer) continue;
      if (send.inbox_offset + send.bytes > inbox->size()) {
        return absl::ResourceExhaustedError(
            absl::StrCat("a message ends at byte ", send.inbox_offset + send.bytes,
                         ", but the inbox of rank ", peer, " has ", inbox->size()));
      }
      batch_.Add(inbox->data() + send.inbox_offset, send.data, send.bytes);
    }
    if (batch_.empty()) return absl::OkStatus();
    const uint32_t count = ++peers_[peer].sent;
    RETURN_IF_ERROR(wait_(stream_.get(), own().DeviceAddress(Ready(peer)), count));
    RETURN_IF_ERROR(batch_.Queue(stream_.get()));
    return write_(stream_.get(), inbox->DeviceAddress(Done(rank_)), count);
  }

  // The first failure, which may be `status`, NCCL's or a peer's. After one, it ends the
  // stream's waits.
  absl::Status Note(const absl::Status& status) {
    const absl::MutexLock lock(&mutex_);
    failure_.Update(status);
    if (remote_ != nullptr) failure_.Update(remote_->failure());
    if (failure_.ok() && own().Load(kAborted) != 0) {
      failure_ = absl::AbortedError("a peer aborted the transport");
    }
    if (!failure_.ok()) Release();
    return failure_;
  }

  void Release() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    // Peers learn first: a copy that no longer waits may overwrite keys that they are reading.
    for (Peer& peer : peers_) {
      if (peer.inbox != nullptr) peer.inbox->Store(kAborted, 1);
    }
    for (int peer = 0; peer < size(); ++peer) {
      own().Store(Ready(peer), peers_[peer].sent);
      own().Store(Done(peer), peers_[peer].received);
    }
    if (remote_ != nullptr) remote_->Abort();
  }

  // Notices a peer's abort or NCCL's failure while this rank's own thread is blocked. It then
  // releases the waits again and again, since a write that a peer had already queued can set a
  // counter back.
  void Watch() {
    absl::Duration period;
    do {
      period = absl::Milliseconds(Note(absl::OkStatus()).ok() ? 50 : 2);
    } while (!closing_.WaitForNotificationWithTimeout(period));
  }

  kernels::Device& device_;
  TransferStream stream_;
  const int rank_;
  StreamOperation write_;
  StreamOperation wait_;
  kernels::Buffer charge_;  // The inbox's part of the device's budget.
  std::vector<Peer> peers_;
  std::unique_ptr<WatchedTransport> remote_;  // Null if every pair of ranks shares memory.

  // The present exchange.
  std::vector<Send> direct_sends_;
  std::vector<Send> remote_sends_;
  std::vector<Receive> direct_receives_;
  std::vector<Receive> remote_receives_;
  CopyBatch batch_;
  std::vector<kernels::cuda::ByteCopy> own_copies_;

  absl::Mutex mutex_;  // Never held across a call into CUDA.
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  absl::Notification closing_;
  std::thread watchdog_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> ConnectPeerCopy(kernels::Device& device,
                                                           const TransportOptions& options) {
  ASSIGN_OR_RETURN(TransferStream stream, TransferStream::Create(device));
  auto transport =
      std::make_unique<PeerCopyTransport>(device, std::move(stream), options.rank, options.size);
  ASSIGN_OR_RETURN(const bool connected, transport->Connect(options));
  if (connected) return transport;
  transport.reset();
  SharedInbox::FreeRetired();
  return ConnectNccl(device, options);
}

}  // namespace ringattn::internal
