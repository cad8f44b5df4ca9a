// ringattn-coordinator: the public API, and the order of all work.
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <string>
#include <thread>

#include "base/host_name.h"
#include "base/status_macros.h"
#include "coordinator/requests/request_limits.h"
#include "coordinator/server/metrics_server.h"
#include "coordinator/server/server.h"
#include "daemon/flags.h"
#include "daemon/introduction.h"
#include "daemon/log.h"
#include "daemon/process.h"

namespace ringattn::coordinator {
namespace {

struct Options {
  int64_t ranks = 0;
  std::string address_file;
  std::optional<daemon::Address> metrics;
  Access paths;
  bool insecure = false;
  absl::Duration token_grace = absl::Seconds(10);
  ClusterOptions cluster;
  ServerOptions server;
};

absl::StatusOr<Options> ParseOptions(int argc, char** argv) {
  Options options;
  ClusterOptions& cluster = options.cluster;
  ServerOptions& server = options.server;
  std::string listen = "127.0.0.1:50051";
  std::string metrics;
  Access& paths = options.paths;
  daemon::Flags flags("Serves ringattn's API, and runs its jobs on the workers that dial in.");
  flags.Text("listen", "HOST:PORT", &listen, "For clients and workers. Default: " + listen + ".");
  flags.Text("socket", "PATH", &server.socket,
             "Also listen on this Unix socket, which needs tokens but no TLS.");
  flags.Text("metrics", "HOST:PORT", &metrics, "Serve Prometheus metrics at /metrics.");
  flags.Integer("ranks", 1, kMaxRanks, &options.ranks, "How many workers. MPI may tell instead.");
  flags.Text("address-file", "PATH", &options.address_file,
             "Once listening, gets the addresses for clients, workers and metrics, a line each.");
  flags.Integer("max-calls", 1, 1 << 16, &cluster.scheduler.max_calls,
                "Calls that may be queued or running. Default: 1024.");
  flags.Bytes("queue-memory", 1, int64_t{1} << 50, &cluster.queue_bytes,
              "Bytes that the Encode and KServe calls among them may take. Default: 2 GiB.");
  flags.Seconds("queue-timeout", &cluster.queue_timeout,
                "A call that would wait for longer than this is refused at once.");
  flags.Bytes("max-memory", 1 << 27, int64_t{1} << 51, &server.max_bytes,
              "Past this many bytes in all, calls are ended. Default: --queue-memory + 2 GiB.");
  flags.Integer("max-attempts", 1, 100, &cluster.max_attempts,
                "How often a batch of an Encode runs, if it loses ranks. Default: 3.");
  flags.Integer("max-contexts", 0, 1 << 12, &cluster.contexts.count,
                "Resident contexts that may exist at once. Default: 256.");
  flags.Seconds("context-timeout", &cluster.contexts.idle,
                "The longest that a resident context may go unused.");
  flags.Seconds("heartbeat-timeout", &cluster.membership.heartbeat_timeout,
                "A worker that is silent for this long has stalled.");
  flags.Seconds("connect-timeout", &cluster.membership.connect_timeout,
                "Go on without the ranks at fault, if connecting and measuring take this long.");
  flags.Seconds("step-timeout", &cluster.turn_timeout,
                "The longest that one layer, or one Attend, may take.");
  flags.Seconds("client-timeout", &server.client_timeout,
                "A client that neither sends nor reads for this long is cancelled.");
  flags.Seconds("drain-timeout", &server.drain_timeout, "How long calls may go on after SIGTERM.");
  flags.Switch("log-jobs", &cluster.log_jobs,
               "Log a line for every job. Slow and failed jobs are always logged.");
  flags.Seconds("slow-job", &cluster.slow_job, "A job that takes this long is logged as slow.");
  flags.Text("token-file", "PATH", &paths.client_token, "The bearer token that clients must send.");
  flags.Text("worker-token-file", "PATH", &paths.worker_token,
             "The one that workers must send. Default: that of --token-file.");
  flags.Text("metrics-token-file", "PATH", &paths.metrics_token,
             "The one that scrapers must send. Default: that of --token-file.");
  flags.Seconds("token-grace", &options.token_grace,
                "How long a token stays good after its file is replaced.");
  flags.Text("tls-cert", "PATH", &paths.certificate, "Serve TLS, with this PEM certificate chain.");
  flags.Text("tls-key", "PATH", &paths.key, "Its private key.");
  flags.Text("tls-client-ca", "PATH", &paths.client_authority,
             "Require certificates from this authority, of clients and workers.");
  flags.Switch("insecure", &options.insecure, "Listen beyond loopback without credentials.");
  RETURN_IF_ERROR(flags.Parse(argc, argv));

  if (server.max_bytes == 0) server.max_bytes = cluster.queue_bytes + (int64_t{2} << 30);
  ASSIGN_OR_RETURN(server.listen, daemon::Address::Parse("--listen", listen));
  cluster.data_ports = {server.listen, !paths.certificate.empty(), server.client_timeout};
  if (metrics.empty() && !paths.metrics_token.empty()) {
    daemon::Log("warning: --metrics-token-file does nothing without --metrics");
  }
  if (metrics.empty()) return options;
  ASSIGN_OR_RETURN(options.metrics, daemon::Address::Parse("--metrics", metrics));
  return options;
}

absl::StatusOr<Access> ReadSafeAccess(const Options& options) {
  ASSIGN_OR_RETURN(Access access, ReadAccess(options.paths));
  if (options.insecure) return access;
  RETURN_IF_ERROR(CheckExposure(options.server.listen, access));
  if (options.metrics) RETURN_IF_ERROR(CheckMetricsExposure(*options.metrics, access));
  return access;
}

absl::Status WriteAddresses(const std::string& path, const std::string& text) {
  const std::string temporary = path + ".tmp";
  std::ofstream file(temporary);
  file << text;
  file.close();
  if (file && std::rename(temporary.c_str(), path.c_str()) == 0) return absl::OkStatus();
  std::remove(temporary.c_str());
  return Invalid("--address-file is '", path, "', which cannot be written");
}

// A coordinator that is told its ranks may just be a child of some MPI job's process.
bool MeetsWorkersThroughMpi(const Options& options) {
  const char* programs = std::getenv("OMPI_NUM_APP_CTX");
  return daemon::LaunchedByMpi() &&
         (options.ranks == 0 || (programs != nullptr && std::string(programs) != "1"));
}

absl::Status Announce(const Options& options, int port, bool mpi) {
  const daemon::Address bound = {options.server.listen.host, port};
  const daemon::Address dialled = {bound.IsWildcard() ? HostName() : bound.host, bound.port};
  if (mpi) RETURN_IF_ERROR(daemon::FinishIntroduction(dialled.ToString()).status());
  if (!options.address_file.empty()) {
    std::string lines = absl::StrCat(bound.ToString(), "\n", dialled.ToString(), "\n");
    if (options.metrics) absl::StrAppend(&lines, options.metrics->ToString(), "\n");
    RETURN_IF_ERROR(WriteAddresses(options.address_file, lines));
  }
  if (options.metrics) daemon::Log("metrics at http://", options.metrics->ToString(), "/metrics");
  daemon::Log("listening on ", bound.ToString(), " for ", options.ranks, " ranks");
  return absl::OkStatus();
}

absl::Status Main(int argc, char** argv) {
  daemon::HandleSignals();
  daemon::SkipDeadlockChecks();
  daemon::SetLogName("coordinator");
  ASSIGN_OR_RETURN(Options options, ParseOptions(argc, argv));
  ASSIGN_OR_RETURN(const Access access, ReadSafeAccess(options));
  Credentials credentials(access, options.token_grace);
  const std::jthread watcher = credentials.Watch([options] { return ReadSafeAccess(options); });
  const bool mpi = MeetsWorkersThroughMpi(options);
  if (mpi) {
    ASSIGN_OR_RETURN(const auto place, daemon::BeginIntroduction(daemon::Role::kCoordinator));
    if (options.ranks == 0) options.ranks = place.workers;
  }
  if (options.ranks == 0) return Invalid("--ranks is missing, and MPI started no workers");
  options.cluster.membership.ranks = static_cast<int>(options.ranks);

  Cluster cluster(options.cluster);
  std::shared_ptr<void> metrics;
  if (options.metrics) {
    ASSIGN_OR_RETURN(metrics, ServeMetrics(*options.metrics, credentials.metrics_token(),
                                           [&] { return cluster.metrics.Render(cluster); }));
  }
  return Serve(cluster, options.server, credentials,
               [&](int port) { return Announce(options, port, mpi); });
}

}  // namespace
}  // namespace ringattn::coordinator

int main(int argc, char** argv) { ringattn::daemon::Exit(ringattn::coordinator::Main(argc, argv)); }
