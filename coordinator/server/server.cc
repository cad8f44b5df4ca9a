#include "coordinator/server/server.h"

#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/support/server_interceptor.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "base/invalid.h"
#include "base/status_macros.h"
#include "coordinator/server/services.h"
#include "coordinator/server/tls.h"
#include "daemon/log.h"
#include "daemon/process.h"
#include "daemon/wire.h"
#include "inference/kserve.grpc.pb.h"
#include "ringattn/internal/bench.grpc.pb.h"
#include "ringattn/v1/ringattn.grpc.pb.h"

namespace ringattn::coordinator {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(20);

// The reflection service is gRPC's own, so its token is checked before the call reaches it.
class ReflectionGuard final : public grpc::experimental::ServerInterceptorFactoryInterface {
 public:
  explicit ReflectionGuard(const BearerToken& token) : token_(token) {}

  grpc::experimental::Interceptor* CreateServerInterceptor(
      grpc::experimental::ServerRpcInfo* call) override {
    const bool reflection = absl::StartsWith(call->method(), "/grpc.reflection.");
    return reflection ? new Check(*call->server_context(), token_) : nullptr;
  }

 private:
  struct Check final : grpc::experimental::Interceptor {
    Check(grpc::ServerContextBase& call, const BearerToken& expected)
        : context(call), token(expected) {}

    void Intercept(grpc::experimental::InterceptorBatchMethods* batch) override {
      if (batch->QueryInterceptionHookPoint(
              grpc::experimental::InterceptionHookPoints::POST_RECV_INITIAL_METADATA)) {
        if (const absl::Status status = Authenticate(context, token); !status.ok()) {
          CancelWith(context, status);
        }
      }
      batch->Proceed();
    }

    grpc::ServerContextBase& context;
    const BearerToken& token;
  };

  const BearerToken& token_;
};

void SetServing(grpc::HealthCheckServiceInterface& health, bool serving) {
  health.SetServingStatus("ringattn.v1.RingAttention", serving);
  health.SetServingStatus(serving);
}

// Until a signal has asked it to stop, and calls have had `drain_timeout` to finish.
void KeepTime(Cluster& cluster, CallServer& calls, grpc::HealthCheckServiceInterface& health,
              absl::Duration drain_timeout) {
  const auto tick = [&] {
    cluster.membership.Tick(absl::Now());
    cluster.contexts.Tick(absl::Now());
    calls.Tick(absl::Now());
    absl::SleepFor(kTick);
  };
  for (bool serving = false; !daemon::StopRequested(); tick()) {
    if (cluster.membership.ready() != serving) SetServing(health, serving = !serving);
  }
  daemon::Log("stopping, with ", cluster.scheduler.counts().calls, " calls to finish");
  SetServing(health, false);
  cluster.scheduler.Drain();
  const absl::Time deadline = absl::Now() + drain_timeout;
  while (cluster.scheduler.counts().calls > 0 && absl::Now() < deadline) tick();
}

// gRPC would replace the socket, and so take the clients of whoever listens on it.
absl::Status CheckUnused(const std::string& socket_path) {
  sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = {}};
  socket_path.copy(address.sun_path, sizeof address.sun_path - 1);
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  const bool used = connect(probe, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
  close(probe);
  return used ? Invalid("--socket is ", socket_path, ", which is in use") : absl::OkStatus();
}

}  // namespace

absl::Status Serve(Cluster& cluster, const ServerOptions& options, const Credentials& credentials,
                   const std::function<absl::Status(int port)>& announce) {
  if (!options.socket.empty()) RETURN_IF_ERROR(CheckUnused(options.socket));
  const bool tls = !credentials.current().certificate.empty();
  const auto security = tls ? RenewableTls(credentials) : grpc::InsecureServerCredentials();
  v1::RingAttention::Service attention;
  internal::Bench::Service bench;
  inference::GRPCInferenceService::Service kserve;
  int port = 0;
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  const auto queue = builder.AddCompletionQueue();
  Pollers pollers(*queue);
  CallServer calls(cluster, PublicMethods(), credentials.client_token(), options.client_timeout,
                   options.max_bytes, pollers);
  builder.AddListeningPort(options.listen.ToString(), security, &port);
  if (!options.socket.empty()) {
    builder.AddListeningPort("unix:" + options.socket, grpc::InsecureServerCredentials());
  }
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.SetMaxReceiveMessageSize(daemon::kMaxMessageBytes);
  calls.Register(builder);
  // Reflection lists only typed services. Under a host that nobody dials, these take no calls.
  for (grpc::Service* service : std::array<grpc::Service*, 3>{&attention, &bench, &kserve}) {
    builder.RegisterService("reflection.invalid", service);
  }
  const auto start_cluster_service =
      RegisterClusterService(builder, cluster, credentials.worker_token(), pollers);
  std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> guards;
  guards.push_back(std::make_unique<ReflectionGuard>(credentials.client_token()));
  builder.experimental().SetInterceptorCreators(std::move(guards));
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot listen on ", options.listen.ToString(),
                     ": the port is in use, or the address is not this host's",
                     tls ? ", or --tls-cert and --tls-key are no pair" : "",
                     options.socket.empty() ? "" : ", or --socket cannot be made"));
  }

  // From here on nothing returns, since the server's destructor would wait for the workers.
  SetServing(*server->GetHealthCheckService(), false);
  pollers.Start();
  calls.Start();
  start_cluster_service();
  if (const absl::Status status = announce(port); !status.ok()) daemon::Exit(status);
  daemon::DeferStop();
  KeepTime(cluster, calls, *server->GetHealthCheckService(), options.drain_timeout);
  cluster.membership.Close();
  server->Shutdown(absl::ToChronoTime(absl::Now() + absl::Seconds(1)));
  daemon::Exit(absl::OkStatus());
}

}  // namespace ringattn::coordinator
