// GET /metrics, over plain HTTP.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/server/credentials.h"
#include "daemon/address.h"

namespace ringattn::coordinator {

// It serves until the result is destroyed. A port of 0 in `listen` becomes a free one. A scraper
// must bear `token`, and `render` runs on the server's threads.
absl::StatusOr<std::shared_ptr<void>> ServeMetrics(daemon::Address& listen,
                                                   const BearerToken& token,
                                                   std::function<std::string()> render);

}  // namespace ringattn::coordinator
