// The CPU transport: Gloo's TCP pairs, whose own thread moves bytes while this one computes.
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include <netdb.h>

#include <csignal>
#include <cstring>
#include <exception>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "base/status_macros.h"
#include "ringattn/transports/connect.h"

namespace ringattn::internal {
namespace {

// Gloo reports errors by exceptions.
template <typename Body>
absl::Status Guarded(const std::string& what, Body body) {
  try {
    return body();
  } catch (const std::exception& error) {
    return absl::UnavailableError(absl::StrCat("gloo could not ", what, ": ", error.what()));
  }
}

// Gloo writes to sockets without MSG_NOSIGNAL, so a dead peer would otherwise end this process.
void IgnoreBrokenPipes() {
  struct sigaction action = {};
  if (sigaction(SIGPIPE, nullptr, &action) == 0 && action.sa_handler == SIG_DFL) {
    std::signal(SIGPIPE, SIG_IGN);
  }
}

// Gloo follows an uninitialised pointer if it cannot resolve a name.
absl::Status CheckResolves(const std::string& host) {
  const addrinfo hints = {.ai_family = AF_UNSPEC, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &found); error != 0) {
    return absl::UnavailableError(
        absl::StrCat("gloo could not connect from address ", host, ": ", gai_strerror(error)));
  }
  freeaddrinfo(found);
  return absl::OkStatus();
}

class GlooTransport final : public Transport {
 public:
  GlooTransport(kernels::Device& device, const TransportOptions& options)
      : device_(device),
        rank_(options.rank),
        size_(options.size),
        timeout_(options.message_timeout),
        sent_(size_),
        received_(size_) {}

  absl::Status Connect(const TransportOptions& options) {
    IgnoreBrokenPipes();
    RETURN_IF_ERROR(CheckResolves(options.address));
    context_ =
        gloo::transport::tcp::CreateDevice(options.address.c_str())->createContext(rank_, size_);
    context_->setTimeout(options.connect_timeout);
    // Each rank listens on one address for each peer, and all addresses are of one size.
    std::string own;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      const std::vector<char> address = context_->createPair(peer)->address().bytes();
      own.append(address.begin(), address.end());
    }
    ASSIGN_OR_RETURN(const std::vector<std::string> all, Meet(options, own));
    const std::stop_callback on_stop(options.stop, [this] { ClosePairs(); });
    const size_t length = own.size() / (size_ - 1);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      if (all[peer].size() != own.size()) {
        return absl::InvalidArgumentError(absl::StrCat("rank ", peer, " does not use gloo"));
      }
      const char* address = all[peer].data() + length * (rank_ < peer ? rank_ : rank_ - 1);
      context_->getPair(peer)->connect({address, address + length});
    }
    return absl::OkStatus();
  }

  TransportKind kind() const override { return TransportKind::kGloo; }
  int rank() const override { return rank_; }
  int size() const override { return size_; }

  absl::StatusOr<kernels::Buffer> ReserveInbox(int64_t bytes) override {
    return device_.AllocateWorkspace(bytes);
  }

  absl::Status Start(std::span<const Send> sends, std::span<const Receive> receives) override {
    MarkBegin(receives);
    RETURN_IF_ERROR(Settle(Guarded("send", [&] { return Post(sends, receives); })));
    return Settle(CopyToSelf(sends, receives));
  }

  absl::Status Finish() override {
    RETURN_IF_ERROR(Settle(Guarded("exchange with a peer", [&] { return Await(); })));
    MarkEnd();
    const absl::MutexLock lock(&mutex_);
    pending_.clear();
    return absl::OkStatus();
  }

  absl::Status Drain() override { return Settle(device_.Synchronize()); }

  void Abort() override {
    const absl::MutexLock lock(&mutex_);
    failure_.Update(TransportAborted());
    for (const Pending& pending : pending_) {
      pending.buffer->abortWaitSend();
      pending.buffer->abortWaitRecv();
    }
  }

 private:
  struct Pending {
    std::unique_ptr<gloo::transport::UnboundBuffer> buffer;
    bool is_send;
  };

  absl::Status Post(std::span<const Send> sends, std::span<const Receive> receives) {
    {
      const absl::MutexLock lock(&mutex_);
      RETURN_IF_ERROR(failure_);
    }
    for (const Receive& receive : receives) {
      if (receive.peer == rank_) continue;
      Track(receive.data, receive.bytes, false).recv(receive.peer, received_[receive.peer]++);
    }
    for (const Send& send : sends) {
      if (send.peer == rank_) continue;
      Track(const_cast<void*>(send.data), send.bytes, true).send(send.peer, sent_[send.peer]++);
    }
    return absl::OkStatus();
  }

  gloo::transport::UnboundBuffer& Track(void* data, int64_t bytes, bool is_send) {
    const absl::MutexLock lock(&mutex_);
    pending_.push_back({context_->createUnboundBuffer(data, bytes), is_send});
    return *pending_.back().buffer;
  }

  absl::Status CopyToSelf(std::span<const Send> sends, std::span<const Receive> receives) const {
    auto receive = receives.begin();
    for (const Send& send : sends) {
      if (send.peer != rank_) continue;
      while (receive != receives.end() && receive->peer != rank_) ++receive;
      if (receive == receives.end() || receive->bytes != send.bytes) {
        return absl::InternalError("a send to this rank itself has no matching receive");
      }
      std::memcpy(receive->data, send.data, send.bytes);
      ++receive;
    }
    return absl::OkStatus();
  }

  absl::Status Await() {
    for (const Pending& pending : pending_) {
      const bool done =
          pending.is_send ? pending.buffer->waitSend(timeout_) : pending.buffer->waitRecv(timeout_);
      if (!done) return TransportAborted();
    }
    return absl::OkStatus();
  }

  // The first failure, which may be `status`. After one, Gloo touches no buffer again, and peers
  // find their connections closed.
  absl::Status Settle(const absl::Status& status) {
    absl::Status failure;
    {
      const absl::MutexLock lock(&mutex_);
      failure_.Update(status);
      if (failure_.ok()) return absl::OkStatus();
      failure = failure_;
    }
    ClosePairs();
    const absl::MutexLock lock(&mutex_);
    pending_.clear();
    return failure;
  }

  void ClosePairs() {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      Guarded("close", [&] {
        context_->getPair(peer)->close();
        return absl::OkStatus();
      }).IgnoreError();
    }
  }

  kernels::Device& device_;
  const int rank_;
  const int size_;
  const std::chrono::milliseconds timeout_;
  std::shared_ptr<gloo::transport::Context> context_;  // Null for one rank.
  std::vector<uint64_t> sent_;                         // Messages so far by peer: the next's slot.
  std::vector<uint64_t> received_;

  absl::Mutex mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::vector<Pending> pending_;  // Changed only under the lock, which Abort takes to read it.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> ConnectGloo(kernels::Device& device,
                                                       const TransportOptions& options) {
  auto transport = std::make_unique<GlooTransport>(device, options);
  if (options.size == 1) return transport;
  const absl::Status status = Guarded(absl::StrCat("connect from address ", options.address),
                                      [&] { return transport->Connect(options); });
  if (options.stop.stop_requested()) return TransportAborted();
  RETURN_IF_ERROR(status);
  return transport;
}

}  // namespace ringattn::internal
