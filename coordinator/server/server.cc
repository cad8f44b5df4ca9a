#include "coordinator/server/server.h"

#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/support/server_interceptor.h>

#include <array>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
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

class GrpcServer final : public Server {
 public:
  GrpcServer(Cluster& cluster, const ServerOptions& options, const Credentials& credentials)
      : cluster_(cluster),
        drain_timeout_(options.drain_timeout),
        calls_(cluster, PublicMethods(), credentials.client_token(), options.client_timeout,
               options.max_bytes),
        workers_(MakeClusterService(cluster, credentials.worker_token())),
        security_(credentials.current().certificate.empty() ? grpc::InsecureServerCredentials()
                                                            : RenewableTls(credentials)) {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    builder.AddListeningPort(options.listen.ToString(), security_, &port_);
    if (!options.socket.empty()) {
      builder.AddListeningPort("unix:" + options.socket, grpc::InsecureServerCredentials());
    }
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1000);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
    builder.SetMaxReceiveMessageSize(daemon::kMaxMessageBytes);
    calls_.Register(builder);
    // Reflection lists only typed services. Under a host that nobody dials, these take no calls.
    for (grpc::Service* service : std::array<grpc::Service*, 3>{&v1_, &bench_, &kserve_}) {
      builder.RegisterService("reflection.invalid", service);
    }
    builder.RegisterService(workers_.get());
    std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> guards;
    guards.push_back(std::make_unique<ReflectionGuard>(credentials.client_token()));
    builder.experimental().SetInterceptorCreators(std::move(guards));
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return;
    SetServing(false);
    calls_.Start();
  }

  bool started() const { return server_ != nullptr; }
  int port() const override { return port_; }

  void Run() override {
    for (bool serving = false; !daemon::StopRequested(); Tick()) {
      if (cluster_.membership.ready() != serving) SetServing(serving = !serving);
    }
    daemon::Log("stopping, with ", cluster_.scheduler.counts().calls, " calls to finish");
    SetServing(false);
    cluster_.scheduler.Drain();
    const absl::Time deadline = absl::Now() + drain_timeout_;
    while (cluster_.scheduler.counts().calls > 0 && absl::Now() < deadline) Tick();
    cluster_.membership.Close();
    server_->Shutdown(absl::ToChronoTime(absl::Now() + absl::Seconds(1)));
  }

 private:
  void Tick() {
    cluster_.membership.Tick(absl::Now());
    cluster_.contexts.Tick(absl::Now());
    calls_.Tick(absl::Now());
    absl::SleepFor(kTick);
  }

  void SetServing(bool serving) {
    server_->GetHealthCheckService()->SetServingStatus("ringattn.v1.RingAttention", serving);
    server_->GetHealthCheckService()->SetServingStatus(serving);
  }

  Cluster& cluster_;
  const absl::Duration drain_timeout_;
  CallServer calls_;
  const std::unique_ptr<grpc::Service> workers_;
  const std::shared_ptr<grpc::ServerCredentials> security_;
  v1::RingAttention::Service v1_;
  internal::Bench::Service bench_;
  inference::GRPCInferenceService::Service kserve_;
  std::unique_ptr<grpc::Server> server_;
  int port_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Cluster& cluster,
                                                      const ServerOptions& options,
                                                      const Credentials& credentials) {
  auto server = std::make_unique<GrpcServer>(cluster, options, credentials);
  if (server->started()) return server;
  return absl::InvalidArgumentError(absl::StrCat(
      "cannot listen on ", options.listen.ToString(),
      ": the port is in use, or the address is not this host's",
      credentials.current().certificate.empty() ? "" : ", or --tls-cert and --tls-key are no pair",
      options.socket.empty() ? "" : ", or --socket cannot be made"));
}

}  // namespace ringattn::coordinator
