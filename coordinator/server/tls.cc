#include "coordinator/server/tls.h"

#include <grpc/grpc.h>
#include <grpc/grpc_security.h>

#include <string>
#include <utility>

namespace ringattn::coordinator {
namespace {

// gRPC's file watcher would read no UTF-16, and would refuse handshakes while a file is away or a
// key is replaced before its certificate. Its C API has a callback, which keeps the last good pair.
class FetchedTls final : public grpc::ServerCredentials {
 public:
  explicit FetchedTls(const Credentials& credentials) : credentials_(credentials) {}

  void SetAuthMetadataProcessor(const std::shared_ptr<grpc::AuthMetadataProcessor>&) override {}

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    const auto request = credentials_.current().client_authority.empty()
                             ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                             : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY;
    grpc_server_credentials* tls = grpc_ssl_server_credentials_create_with_options(
        grpc_ssl_server_credentials_create_options_using_config_fetcher(request, Fetch, this));
    const int port = grpc_server_add_http2_port(server, address.c_str(), tls);
    grpc_server_credentials_release(tls);
    return port;
  }

  static grpc_ssl_certificate_config_reload_status Fetch(
      void* self, grpc_ssl_server_certificate_config** config) {
    auto& tls = *static_cast<FetchedTls*>(self);
    const absl::MutexLock lock(&tls.mutex_);
    const Access access = tls.credentials_.current();
    if (SameTls(std::exchange(tls.fetched_, access), access)) {
      return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    }
    const grpc_ssl_pem_key_cert_pair pair = {access.key.c_str(), access.certificate.c_str()};
    // gRPC aborts without an authority, even where it asks no client for a certificate.
    const std::string& authority =
        access.client_authority.empty() ? access.certificate : access.client_authority;
    *config = grpc_ssl_server_certificate_config_create(authority.c_str(), &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  const Credentials& credentials_;
  absl::Mutex mutex_;
  Access fetched_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<grpc::ServerCredentials> RenewableTls(const Credentials& credentials) {
  return std::make_shared<FetchedTls>(credentials);
}

}  // namespace ringattn::coordinator
