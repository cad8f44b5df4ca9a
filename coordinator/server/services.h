// The gRPC services: thin adapters over the jobs, the membership and the pool of streams.
#pragma once

#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_context.h>

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "coordinator/cluster.h"
#include "coordinator/server/call_server.h"
#include "daemon/secrets.h"

namespace ringattn::coordinator {

// What clients may call.
Methods PublicMethods();

std::unique_ptr<grpc::Service> MakeClusterService(Cluster& cluster, const std::string& token);

inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), absl::StrCat(status.message())};
}

// OK if `token` is empty, or the call bears it.
inline absl::Status Authenticate(const grpc::ServerContextBase& context, const std::string& token) {
  if (token.empty()) return absl::OkStatus();
  const auto header = context.client_metadata().find("authorization");
  if (header != context.client_metadata().end() &&
      daemon::BearsToken({header->second.begin(), header->second.end()}, token)) {
    return absl::OkStatus();
  }
  return absl::UnauthenticatedError("the bearer token is missing or wrong");
}

}  // namespace ringattn::coordinator
