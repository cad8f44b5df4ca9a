#include "coordinator/server/access.h"

#include "base/status_macros.h"
#include "coordinator/requests/request_limits.h"
#include "daemon/secrets.h"

namespace ringattn::coordinator {

absl::StatusOr<Access> ReadAccess(const Access& paths) {
  if (paths.certificate.empty() != paths.key.empty()) {
    return Invalid("--tls-cert and --tls-key must be given together");
  }
  if (paths.certificate.empty() && !paths.client_authority.empty()) {
    return Invalid("--tls-client-ca needs --tls-cert and --tls-key");
  }
  Access access;
  ASSIGN_OR_RETURN(access.client_token, daemon::ReadToken("--token-file", paths.client_token));
  ASSIGN_OR_RETURN(access.worker_token,
                   daemon::ReadToken("--worker-token-file", paths.worker_token));
  ASSIGN_OR_RETURN(access.metrics_token,
                   daemon::ReadToken("--metrics-token-file", paths.metrics_token));
  ASSIGN_OR_RETURN(access.certificate, daemon::ReadPem("--tls-cert", paths.certificate));
  ASSIGN_OR_RETURN(access.key, daemon::ReadPem("--tls-key", paths.key));
  ASSIGN_OR_RETURN(access.client_authority,
                   daemon::ReadPem("--tls-client-ca", paths.client_authority));
  if (access.worker_token.empty()) access.worker_token = access.client_token;
  if (access.metrics_token.empty()) access.metrics_token = access.client_token;
  return access;
}

bool SameTls(const Access& a, const Access& b) {
  return a.certificate == b.certificate && a.key == b.key &&
         a.client_authority == b.client_authority;
}

absl::Status CheckExposure(const daemon::Address& listen, const Access& access) {
  if (listen.IsLoopback() || !access.client_token.empty() || !access.client_authority.empty()) {
    return absl::OkStatus();
  }
  return Invalid("--listen is ", listen.ToString(), ", which is open to other hosts: give ",
                 "--token-file or --tls-client-ca, or else --insecure");
}

absl::Status CheckMetricsExposure(const daemon::Address& listen, const Access& access) {
  const bool leaks = !access.certificate.empty() && access.metrics_token == access.client_token;
  if (listen.IsLoopback() || (!access.metrics_token.empty() && !leaks)) return absl::OkStatus();
  return Invalid("--metrics is ", listen.ToString(), ", which is open to other hosts and has no ",
                 "TLS: give --metrics-token-file, or else --insecure");
}

}  // namespace ringattn::coordinator
