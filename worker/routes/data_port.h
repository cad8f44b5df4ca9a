// Where clients reach a rank: a TCP port for direct streams, and a Unix socket for shared memory.
// Neither is open until a job needs it, and both admit only the bearer of a ticket.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "link/connection.h"
#include "ringattn/internal/cluster.pb.h"
#include "worker/routes/regions.h"

namespace ringattn::worker {

// One of a client's tensors. All the rows that its task names lie within the region.
struct SharedTensor {
  std::shared_ptr<Region> region;
  std::byte* data = nullptr;
};

// What the bearer of a ticket brought.
struct ClientLink {
  v1::Route route = v1::ROUTE_UNSPECIFIED;  // If nobody came.
  std::optional<link::Connection> stream;
  std::map<std::string, SharedTensor> tensors;
};

// Good for one connection, until it expires, or is withdrawn or destroyed.
class Ticket {
 public:
  explicit Ticket(internal::ClientTransfer transfer);

  // Withdraws it.
  ClientLink TakeLink();

 private:
  friend class DataPort;

  const internal::ClientTransfer transfer_;
  absl::Mutex mutex_;
  absl::Time expiry_ ABSL_GUARDED_BY(mutex_);
  ClientLink client_ ABSL_GUARDED_BY(mutex_);
};

// For any thread but the device's.
class DataPort {
 public:
  // A `port` of 0 is any free one.
  DataPort(kernels::Device& device, DeviceThread& thread, int port)
      : regions_(device, thread), asked_port_(port) {}

  // Tells `plan` the ticket and where to present it, less what could not be opened.
  absl::StatusOr<std::shared_ptr<Ticket>> Issue(const internal::ClientTransfer& transfer,
                                                v1::RankPlan& plan);

  Regions& regions() { return regions_; }

 private:
  absl::Status OpenPort(const std::string& host, bool tls) ABSL_EXCLUSIVE_LOCKS_REQUIRED(opening_);
  absl::Status OpenSocket() ABSL_EXCLUSIVE_LOCKS_REQUIRED(opening_);
  absl::Status Handshake(link::Descriptor socket, v1::Route route,
                         const std::optional<link::Tls>& tls);
  std::shared_ptr<Ticket> Redeem(const std::string& secret);
  absl::Status MapTensors(const v1::RankHello& hello, const internal::ClientTransfer& transfer,
                          std::vector<link::Descriptor> descriptors, ClientLink& client);

  Regions regions_;
  const int asked_port_;

  absl::Mutex mutex_;
  std::map<std::string, std::weak_ptr<Ticket>> tickets_ ABSL_GUARDED_BY(mutex_);

  absl::Mutex opening_;
  v1::RankPlan open_ ABSL_GUARDED_BY(opening_);  // The host, port, certificate and socket.
  std::jthread port_thread_ ABSL_GUARDED_BY(opening_);
  std::jthread socket_thread_ ABSL_GUARDED_BY(opening_);
};

}  // namespace ringattn::worker
