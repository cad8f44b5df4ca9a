#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "coordinator/server/services.h"
#include "daemon/address.h"
#include "daemon/log.h"
#include "daemon/secrets.h"
#include "ringattn/internal/cluster.grpc.pb.h"

namespace ringattn::coordinator {
namespace {

using JoinStream = grpc::ServerReaderWriter<internal::CoordinatorMessage, internal::WorkerMessage>;
using ClusterBase = internal::Cluster::WithAsyncMethod_RunTasks<internal::Cluster::Service>;

// From "ipv4:10.0.0.1:4321" or "ipv6:%5B::1%5D:4321".
std::string PeerHost(const grpc::ServerContext& context) {
  const std::string peer = absl::StrReplaceAll(context.peer(), {{"%5B", "["}, {"%5D", "]"}});
  const auto address = daemon::Address::Parse("peer", peer.substr(peer.find(':') + 1));
  return address.ok() ? address->host : "127.0.0.1";
}

// Writes on a thread of its own, so that a stalled worker holds up nobody.
class QueuedLink final : public WorkerLink {
 public:
  QueuedLink(grpc::ServerContext& context, JoinStream& stream)
      : context_(context), writer_([this, &stream] { WriteAll(stream); }) {}

  ~QueuedLink() override {
    const absl::MutexLock lock(&mutex_);
    finished_ = true;
  }

  void Send(const internal::CoordinatorMessage& message) override {
    const absl::MutexLock lock(&mutex_);
    outbox_.push_back(message);
  }

  void Close() override { context_.TryCancel(); }

 private:
  bool HasNews() const { return finished_ || !outbox_.empty(); }

  void WriteAll(JoinStream& stream) {
    while (true) {
      internal::CoordinatorMessage message;
      {
        const absl::MutexLock lock(&mutex_, absl::Condition(this, &QueuedLink::HasNews));
        if (finished_) return;
        message = std::move(outbox_.front());
        outbox_.pop_front();
      }
      if (!stream.Write(message)) return;
    }
  }

  grpc::ServerContext& context_;
  absl::Mutex mutex_;
  std::deque<internal::CoordinatorMessage> outbox_ ABSL_GUARDED_BY(mutex_);
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread writer_;
};

// It has no thread of its own. Each reply is passed on by the poller that has read it.
struct GrpcTaskStream final : TaskStream, std::enable_shared_from_this<GrpcTaskStream> {
  GrpcTaskStream(Pollers& own, StreamPool& pool) : pollers(own), take(pool.Serve(*this)) {}

  bool Write(const internal::TaskCommand& command) override {
    return pollers.Await([&](void* tag) { messages.Write(command, tag); });
  }
  void Cancel() override { context.TryCancel(); }

  void ReadAll() {
    messages.Read(&reply, pollers.BlockingTag([this, self = shared_from_this()](bool ok) {
      if (take(ok ? std::optional(std::exchange(reply, {})) : std::nullopt)) return ReadAll();
      Finish(absl::OkStatus());
    }));
  }

  void Finish(const absl::Status& status) {
    messages.Finish(ToGrpc(status), Pollers::Tag([self = shared_from_this()](bool) {}));
  }

  Pollers& pollers;
  const StreamPool::ReplyTaker take;
  grpc::ServerContext context;
  grpc::ServerAsyncReaderWriter<internal::TaskCommand, internal::TaskReply> messages{&context};
  internal::TaskReply reply;
};

class ClusterService final : public ClusterBase {
 public:
  ClusterService(Cluster& cluster, const BearerToken& token) : cluster_(cluster), token_(token) {}

  grpc::Status Join(grpc::ServerContext* context, JoinStream* stream) override {
    const absl::Status status = Serve(*context, *stream);
    if (!status.ok()) daemon::Log("refused a worker: ", status.message());
    return ToGrpc(status);
  }

  void ListenForTaskStreams(Pollers& pollers) {
    const auto stream = std::make_shared<GrpcTaskStream>(pollers, cluster_.streams);
    const auto on_stream = [this, stream, &pollers](bool ok) {
      if (!ok) return;  // The server is shutting down.
      ListenForTaskStreams(pollers);
      const absl::Status status =
          HasJoined(stream->context) ? absl::OkStatus() : Authenticate(stream->context, token_);
      status.ok() ? stream->ReadAll() : stream->Finish(status);
    };
    RequestRunTasks(&stream->context, &stream->messages, &pollers.queue(), &pollers.queue(),
                    Pollers::Tag(on_stream));
  }

 private:
  // A worker keeps the token that it joined with, since its file may be replaced before or after
  // the coordinator's. No other host may use that token once it has lapsed.
  bool HasJoined(const grpc::ServerContext& context) {
    const std::string host = PeerHost(context);
    const std::string authorization = Authorization(context);
    const absl::MutexLock lock(&mutex_);
    const auto [first, last] = joined_.equal_range(host);
    return std::any_of(first, last, [&](const auto& entry) {
      return daemon::SameSecret(entry.second, authorization);
    });
  }

  absl::Status Serve(grpc::ServerContext& context, JoinStream& stream) {
    RETURN_IF_ERROR(Authenticate(context, token_));
    mutex_.Lock();
    const auto entry = joined_.emplace(PeerHost(context), Authorization(context));
    mutex_.Unlock();
    const absl::Cleanup forget = [&] {
      const absl::MutexLock lock(&mutex_);
      joined_.erase(entry);
    };
    internal::WorkerMessage message;
    if (!stream.Read(&message) || !message.has_hello()) {
      return absl::InvalidArgumentError("hello is unset in the first message");
    }
    const int rank = message.hello().rank().rank();
    Membership& membership = cluster_.membership;
    QueuedLink link(context, stream);
    RETURN_IF_ERROR(membership.Join(message.hello(), PeerHost(context), link, absl::Now()));
    while (stream.Read(&message)) {
      if (message.has_closed_stream()) cluster_.streams.Closed(message.closed_stream());
      membership.Receive(rank, link, message, absl::Now());
    }
    membership.Leave(rank, link);
    cluster_.streams.DropDeparted();
    return absl::OkStatus();
  }

  Cluster& cluster_;
  const BearerToken& token_;
  absl::Mutex mutex_;
  // The host and the Authorization header of each Join.
  std::multimap<std::string, std::string> joined_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::function<void()> RegisterClusterService(grpc::ServerBuilder& builder, Cluster& cluster,
                                             const BearerToken& token, Pollers& pollers) {
  const auto service = std::make_shared<ClusterService>(cluster, token);
  builder.RegisterService(service.get());
  return [service, &pollers] { service->ListenForTaskStreams(pollers); };
}

}  // namespace ringattn::coordinator
