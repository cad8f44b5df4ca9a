#include "coordinator/server/call_server.h"

#include <grpcpp/impl/rpc_service_method.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <exception>
#include <system_error>
#include <utility>

#include "base/status_macros.h"
#include "coordinator/server/heap.h"
#include "coordinator/server/services.h"

namespace ringattn::coordinator {
namespace {

// For calls with no place in the queue: queries, and jobs that are sending their last response.
constexpr int64_t kLeastSpareThreads = 1024;

void Finish(const std::shared_ptr<CallStream>& stream, const absl::Status& status) {
  stream->messages.Finish(ToGrpc(status), Tag([stream](bool) {}));
}

absl::Status Serve(const Method& method, Cluster& cluster, Call& call) {
  try {
    return method.serve(cluster, call);
  } catch (const std::exception& error) {  // No memory.
    return absl::ResourceExhaustedError(absl::StrCat("the coordinator failed: ", error.what()));
  }
}

// glibc hands an ended thread's stack to the next with some 16 KiB still resident, so a full queue
// would swell until each of its calls had such a stack.
[[gnu::noinline]] void ReleaseUnusedStack() {
  constexpr size_t kOwnBytes = 1024;  // More than this frame and madvise's.
  constexpr size_t kPages = 8;
  const size_t page = sysconf(_SC_PAGE_SIZE);
  char* end = static_cast<char*>(__builtin_frame_address(0)) - kOwnBytes;
  end -= reinterpret_cast<uintptr_t>(end) % page;
  madvise(end - kPages * page, kPages * page, MADV_DONTNEED);
}

}  // namespace

// In place of a generated service, which parses a request before any check can refuse it. On the
// wire, every kind of method is a stream both ways.
class CallServer::Service final : public grpc::Service {
 public:
  explicit Service(std::vector<Method> served) : methods(std::move(served)) {
    for (int index = 0; index < std::ssize(methods); ++index) {
      AddMethod(new grpc::internal::RpcServiceMethod(
          methods[index].path, grpc::internal::RpcMethod::BIDI_STREAMING, nullptr));
      MarkMethodAsync(index);
    }
  }

  using grpc::Service::RequestAsyncBidiStreaming;

  const std::vector<Method> methods;
};

CallServer::CallServer(Cluster& cluster, std::string token, absl::Duration idle_limit,
                       int64_t max_bytes)
    : cluster_(cluster),
      token_(std::move(token)),
      guards_{Watchdog(idle_limit), MemoryGuard(max_bytes, ResidentBytes, ReleaseFreeMemory)} {}

CallServer::~CallServer() {
  if (queue_ != nullptr) queue_->Shutdown();
}

void CallServer::Register(const std::vector<std::vector<Method>>& services,
                          grpc::ServerBuilder& builder) {
  for (const std::vector<Method>& methods : services) {
    builder.RegisterService(services_.emplace_back(std::make_unique<Service>(methods)).get());
  }
  queue_ = builder.AddCompletionQueue();
}

void CallServer::Start() {
  const unsigned pollers = std::clamp(std::thread::hardware_concurrency() / 4, 1U, 4U);
  while (pollers_.size() < pollers) {
    for (const auto& service : services_) {
      for (int index = 0; index < std::ssize(service->methods); ++index) Listen(*service, index);
    }
    pollers_.emplace_back([this] {
      void* tag = nullptr;
      for (bool ok = false; queue_->Next(&tag, &ok);) Complete(tag, ok);
    });
  }
}

void CallServer::Tick(absl::Time now) {
  guards_.watchdog.Tick(now);
  guards_.memory.Tick(now);
  if (!any_cancelled_.exchange(false)) return;
  cluster_.batcher.WakeCancelled();
  cluster_.scheduler.WakeCancelled();
}

void CallServer::Listen(Service& service, int index) {
  const auto stream = std::make_shared<CallStream>();
  stream->context.AsyncNotifyWhenDone(Tag([this, stream](bool) {
    if (!stream->context.IsCancelled()) return;
    stream->cancelled = true;
    any_cancelled_ = true;
  }));
  const auto on_call = [this, &service, index, stream](bool ok) {
    if (!ok) return;  // The server is shutting down.
    Listen(service, index);
    const absl::Status admitted = Admit(service.methods[index], stream);
    if (!admitted.ok()) Finish(stream, admitted);
  };
  service.RequestAsyncBidiStreaming(index, &stream->context, &stream->messages, queue_.get(),
                                    queue_.get(), Tag(on_call));
}

absl::Status CallServer::Admit(const Method& method, const std::shared_ptr<CallStream>& stream) {
  RETURN_IF_ERROR(Authenticate(stream->context, token_));
  const auto refuse = [&](const absl::Status& cause) {
    if (method.job != nullptr) cluster_.metrics.CountCall(method.job, cause);
    return cause;
  };
  absl::StatusOr<Lease> place = method.job != nullptr ? cluster_.scheduler.Enter() : Lease();
  if (!place.ok()) return refuse(place.status());
  const int64_t queued = cluster_.options.scheduler.max_calls;
  const int64_t limit = queued + std::max(queued, kLeastSpareThreads);
  if (call_threads_ >= limit) {
    return refuse(absl::ResourceExhaustedError(
        absl::StrCat("the service has ", limit, " calls of all kinds, which is its limit")));
  }
  ++call_threads_;
  Lease counted(this, [](CallServer* server) { --server->call_threads_; });
  try {
    std::thread([this, &method, stream, held = *std::move(place),
                 own = std::move(counted)]() mutable {
      ReleaseUnusedStack();
      Call call(*stream, guards_, method.job, std::move(held));
      Finish(stream, Serve(method, cluster_, call));
    }).detach();
  } catch (const std::system_error& error) {
    return refuse(absl::ResourceExhaustedError(
        absl::StrCat("the coordinator cannot start a thread: ", error.what())));
  }
  return absl::OkStatus();
}

}  // namespace ringattn::coordinator
