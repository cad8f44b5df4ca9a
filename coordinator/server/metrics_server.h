// GET /metrics, over plain HTTP.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/server/credentials.h"
#include "daemon/address.h"

namespace ringattn::coordinator {

class MetricsServer {
 public:
  // A scraper must bear `token`. `render` runs on the server's threads.
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(const daemon::Address& listen,
                                                              const BearerToken& token,
                                                              std::function<std::string()> render);
  virtual ~MetricsServer() = default;

  virtual daemon::Address address() = 0;
};

}  // namespace ringattn::coordinator
