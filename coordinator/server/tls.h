// The TLS of the coordinator's port.
#pragma once

#include <grpcpp/security/server_credentials.h>

#include <memory>

#include "coordinator/server/credentials.h"

namespace ringattn::coordinator {

// Each handshake takes the certificate, the key and the clients' authority that `credentials` has
// then. Open connections stay as they are. The result must outlive its server.
std::shared_ptr<grpc::ServerCredentials> RenewableTls(const Credentials& credentials);

}  // namespace ringattn::coordinator
