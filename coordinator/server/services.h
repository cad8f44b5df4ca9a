// The gRPC services: thin adapters over the jobs, the membership and the pool of streams.
#pragma once

#include <grpcpp/server_context.h>

#include <exception>
#include <functional>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "coordinator/cluster.h"
#include "coordinator/server/call_server.h"
#include "coordinator/server/credentials.h"

namespace ringattn::coordinator {

// What clients may call.
Methods PublicMethods();

// What workers call. The result owns the service, and starts it once the gRPC server has started.
std::function<void()> RegisterClusterService(grpc::ServerBuilder& builder, Cluster& cluster,
                                             const BearerToken& token, Pollers& pollers);

template <typename Work>
auto Guarded(const Work& work) -> decltype(work()) {
  try {
    return work();
  } catch (const std::exception& error) {  // No memory, or no thread.
    return absl::ResourceExhaustedError(absl::StrCat("the coordinator failed: ", error.what()));
  }
}

inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), absl::StrCat(status.message())};
}

// The call's Authorization header, or nothing.
inline std::string Authorization(const grpc::ServerContextBase& context) {
  const auto header = context.client_metadata().find("authorization");
  if (header == context.client_metadata().end()) return "";
  return {header->second.begin(), header->second.end()};
}

inline absl::Status Authenticate(const grpc::ServerContextBase& context, const BearerToken& token) {
  if (token.Admits(Authorization(context), absl::Now())) return absl::OkStatus();
  return absl::UnauthenticatedError("the bearer token is missing or wrong");
}

}  // namespace ringattn::coordinator
