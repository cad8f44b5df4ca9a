// The coordinator's gRPC server, for clients and workers alike.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/cluster.h"
#include "coordinator/server/credentials.h"
#include "daemon/address.h"

namespace ringattn::coordinator {

struct ServerOptions {
  daemon::Address listen;
  std::string socket;     // The path of a Unix socket that serves the same without TLS, or empty.
  int64_t max_bytes = 0;  // Of the whole process.
  absl::Duration client_timeout = absl::Seconds(60);
  absl::Duration drain_timeout = absl::Seconds(15);
};

// Once it listens, it tells `announce` its port. It keeps the cluster's time until a signal asks it
// to stop, lets calls finish, and ends the process. It returns only if it cannot listen.
absl::Status Serve(Cluster& cluster, const ServerOptions& options, const Credentials& credentials,
                   const std::function<absl::Status(int port)>& announce);

}  // namespace ringattn::coordinator
