// The coordinator's gRPC server, for clients and workers alike.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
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

class Server {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(Cluster& cluster,
                                                       const ServerOptions& options,
                                                       const Credentials& credentials);
  virtual ~Server() = default;

  virtual int port() const = 0;

  // Keeps the cluster's time until a signal asks it to stop, and then lets calls finish.
  virtual void Run() = 0;
};

}  // namespace ringattn::coordinator
