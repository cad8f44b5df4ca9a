// The routes on which a client moves an Attend's tensors by itself.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/shared_memory.h"
#include "link/connection.h"
#include "ringattn/client.h"

namespace ringattn::client {

// Destroying one abandons it.
class Transfer {
 public:
  virtual ~Transfer() = default;
  // Once the service has sent its report. It leaves the padding alone.
  virtual absl::Status Finish() = 0;
};

// All that it refers to outlives the transfer. The plan's rows lie within their tensors.
struct TransferJob {
  const v1::TransferPlan& plan;
  const TensorBytes& inputs;
  AttendResult& result;
  link::CancelCheck cancelled;
};

// Both return once every rank has taken its ticket. A rank with no host of its own is on `host`.
// DEADLINE_EXCEEDED means that a port was silent.
absl::StatusOr<std::unique_ptr<Transfer>> OpenDirect(const TransferJob& job,
                                                     const std::string& host);
absl::StatusOr<std::unique_ptr<Transfer>> OpenShared(const TransferJob& job,
                                                     std::shared_ptr<RegionPool> pool);

// Presents a rank's ticket, and waits for its answer.
absl::Status Handshake(link::Connection& connection, const v1::RankHello& hello,
                       std::span<const int> descriptors = {});

// `cancelled`, but for at most `limit` from now.
link::CancelCheck Within(absl::Duration limit, link::CancelCheck cancelled);
inline constexpr absl::Duration kHandshakeTimeout = absl::Seconds(10);

// Chooses among the routes for the calls of one client. For any thread.
class Router {
 public:
  struct Choice {
    v1::Route route = v1::ROUTE_COORDINATOR;
    std::unique_ptr<Transfer> transfer;  // Null for the coordinator.
  };

  // `address` is the coordinator's.
  explicit Router(const std::string& address);

  static bool WantsPlan(v1::Route asked, const TensorBytes& inputs);
  absl::StatusOr<Choice> Choose(v1::Route asked, const TransferJob& job);

 private:
  absl::StatusOr<Choice> Open(v1::Route route, const TransferJob& job);

  std::string host_ = "localhost";
  const std::shared_ptr<RegionPool> pool_ = std::make_shared<RegionPool>();
  absl::Mutex mutex_;
  absl::Time shun_direct_until_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

void FillPadding(const v1::TransferPlan& plan, AttendResult& result);

}  // namespace ringattn::client
