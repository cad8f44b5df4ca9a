#include "coordinator/server/call_server.h"

#include <algorithm>
#include <chrono>
#include <system_error>
#include <utility>

#include "base/status_macros.h"
#include "coordinator/scheduling/retry_delay.h"
#include "coordinator/server/heap.h"
#include "coordinator/server/services.h"

namespace ringattn::coordinator {
namespace {

// For calls with no place in the queue: queries, and jobs that are sending their last response.
constexpr int64_t kLeastSpareThreads = 1024;

void Finish(const std::shared_ptr<CallStream>& stream, const absl::Status& status) {
  if (stream->finished) return;
  if (const auto delay = RetryDelayMs(status)) {
    stream->context.AddTrailingMetadata(kRetryDelayKey, *delay);
  }
  stream->messages.Finish(ToGrpc(status), Pollers::Tag([stream](bool) {}));
}

// A client is what it calls itself, or else its connection.
std::shared_ptr<Requester> RequesterOf(const grpc::ServerContext& context) {
  const auto name = context.client_metadata().find("ringattn-client");
  const bool endless = context.deadline() == std::chrono::system_clock::time_point::max();
  return std::make_shared<Requester>(
      name != context.client_metadata().end()
          ? std::string(name->second.begin(), name->second.end())
          : context.peer(),
      endless ? absl::InfiniteFuture() : absl::FromChrono(context.deadline()));
}

}  // namespace

CallServer::CallServer(Cluster& cluster, Methods methods, const BearerToken& token,
                       absl::Duration idle_limit, int64_t max_bytes, Pollers& pollers)
    : cluster_(cluster),
      methods_(std::move(methods)),
      token_(token),
      guard_(idle_limit, max_bytes, ResidentBytes, ReleaseFreeMemory),
      pollers_(pollers) {}

void CallServer::Register(grpc::ServerBuilder& builder) {
  builder.RegisterAsyncGenericService(&service_);
}

void CallServer::Start() {
  for (int i = 0; i < pollers_.fewest(); ++i) Listen();
}

void CallServer::Tick(absl::Time now) {
  cluster_.scheduler.Tick(now);
  cluster_.backlog.Tick(cluster_.scheduler.epoch().get());
  guard_.Tick(now);
  if (!any_cancelled_.exchange(false)) return;
  cluster_.batcher.WakeCancelled();
  cluster_.scheduler.WakeCancelled();
  cluster_.turns.WakeCancelled();
}

void CallServer::Listen() {
  const auto stream = std::make_shared<CallStream>(pollers_);
  stream->context.AsyncNotifyWhenDone(Pollers::Tag([this, stream](bool) {
    if (!stream->context.IsCancelled()) return;
    stream->cancelled = true;
    any_cancelled_ = true;
  }));
  const auto on_call = [this, stream](bool ok) {
    if (!ok) return;  // The server is shutting down.
    Listen();
    const absl::Status admitted = Admit(stream);
    if (!admitted.ok()) Finish(stream, admitted);
  };
  service_.RequestCall(&stream->context, &stream->messages, &pollers_.queue(), &pollers_.queue(),
                       Pollers::Tag(on_call));
}

absl::Status CallServer::Admit(const std::shared_ptr<CallStream>& stream) {
  const auto found = methods_.find(stream->context.method());
  if (found == methods_.end()) return absl::UnimplementedError("the service has no such method");
  const Method& method = found->second;
  RETURN_IF_ERROR(Authenticate(stream->context, token_));
  const auto refuse = [&](const absl::Status& cause) {
    if (method.job != nullptr) cluster_.metrics.CountCall(method.job, cause);
    return cause;
  };
  stream->requester = RequesterOf(stream->context);
  absl::StatusOr<Lease> place =
      method.job != nullptr ? cluster_.scheduler.Enter(stream->requester) : Lease();
  if (!place.ok()) return refuse(place.status());
  const int64_t queued = cluster_.options.scheduler.max_calls;
  const int64_t limit = queued + std::max(queued, kLeastSpareThreads);
  if (call_threads_ >= limit) {
    return refuse(TryAgainLater(
        absl::StrCat("the service has ", limit, " calls of all kinds, which is its limit")));
  }
  ++call_threads_;
  Lease counted(this, [](CallServer* server) { --server->call_threads_; });
  try {
    pollers_.Run(
        [this, &method, stream, held = *std::move(place), own = std::move(counted)]() mutable {
          Call call(*stream, guard_, method.job, std::move(held));
          Finish(stream, Guarded([&] { return method.serve(cluster_, call); }));
        });
  } catch (const std::system_error& error) {
    return refuse(absl::ResourceExhaustedError(
        absl::StrCat("the coordinator cannot start a thread: ", error.what())));
  }
  return absl::OkStatus();
}

}  // namespace ringattn::coordinator
