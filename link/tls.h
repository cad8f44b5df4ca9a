// TLS for direct streams. A rank makes its own key, and the coordinator vouches for its certificate
// by sending that to the client, under the service's TLS. So no private key leaves its host.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

struct ssl_ctx_st;

namespace ringattn::link {

struct Tls {
  // With a new key, and a self-signed certificate.
  static absl::StatusOr<Tls> ForRank();
  // Trusts that certificate alone.
  static absl::StatusOr<Tls> ForClient(const std::string& certificate);

  std::shared_ptr<ssl_ctx_st> context;
  bool server = false;
  std::string certificate;  // The rank's, as PEM.
};

// UNAVAILABLE, with the cause that OpenSSL last gave on this thread.
absl::Status TlsError(const std::string& what);

}  // namespace ringattn::link
