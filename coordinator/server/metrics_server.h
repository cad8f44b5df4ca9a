// GET /metrics, over plain HTTP.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/address.h"

namespace ringattn::coordinator {

class MetricsServer {
 public:
  // A scraper must bear `token`, unless that is empty. `render` runs on the server's threads.
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(const daemon::Address& listen,
                                                              std::string token,
                                                              std::function<std::string()> render);
  virtual ~MetricsServer() = default;

  virtual daemon::Address address() = 0;
};

}  // namespace ringattn::coordinator
