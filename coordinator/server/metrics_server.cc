#include "coordinator/server/metrics_server.h"

#include <CivetServer.h>

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace ringattn::coordinator {
namespace {

// prometheus-cpp's Exposer is this same server, but it knows no bearer tokens.
class MetricsServer final : private CivetHandler {
 public:
  MetricsServer(daemon::Address& listen, const BearerToken& token,
                std::function<std::string()> render)
      : token_(token),
        render_(std::move(render)),
        server_(std::vector<std::string>{"listening_ports", listen.ToString(), "num_threads", "4",
                                         "request_timeout_ms", "5000"}) {
    server_.addHandler("/metrics$", this);
    listen.port = server_.getListeningPorts().at(0);
  }

 private:
  using CivetHandler::handleGet;

  bool handleGet(CivetServer*, mg_connection* connection) override {
    const char* authorization = mg_get_header(connection, "Authorization");
    const bool admitted = token_.Admits(authorization == nullptr ? "" : authorization, absl::Now());
    const std::string body = admitted ? render_() : "the bearer token is missing or wrong\n";
    const std::string reply = absl::StrCat(
        "HTTP/1.1 ", admitted ? "200 OK" : "401 Unauthorized\r\nWWW-Authenticate: Bearer",
        "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nConnection: close",
        "\r\nContent-Length: ", body.size(), "\r\n\r\n", body);
    mg_write(connection, reply.data(), reply.size());
    return true;
  }

  const BearerToken& token_;
  const std::function<std::string()> render_;
  CivetServer server_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<void>> ServeMetrics(daemon::Address& listen,
                                                   const BearerToken& token,
                                                   std::function<std::string()> render) {
  try {
    return std::make_shared<MetricsServer>(listen, token, std::move(render));
  } catch (const CivetException&) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot serve --metrics on ", listen.ToString(),
                     ": the port is in use, or the address is not this host's"));
  }
}

}  // namespace ringattn::coordinator
