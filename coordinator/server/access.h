// Who may call the coordinator.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "daemon/address.h"

namespace ringattn::coordinator {

// An empty field turns its check off.
struct Access {
  std::string client_token;
  std::string worker_token;
  std::string metrics_token;
  std::string certificate;  // PEM, as are the next two.
  std::string key;
  std::string client_authority;
};

// Each field of `paths` names the file that holds it.
absl::StatusOr<Access> ReadAccess(const Access& paths);

bool SameTls(const Access& a, const Access& b);

// Refuses an address that would let anybody on another host in.
absl::Status CheckExposure(const daemon::Address& listen, const Access& access);
// The same for metrics, which have no TLS, and so must not give away a token that TLS protects.
absl::Status CheckMetricsExposure(const daemon::Address& listen, const Access& access);

}  // namespace ringattn::coordinator
