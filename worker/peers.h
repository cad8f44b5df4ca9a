// Whether a rank can reach each of its peers. A transport's connecting fails for all ranks at once,
// and does not say whose fault that was, so they first dial each other.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ringattn/transports/transport.h"

namespace ringattn::worker {

// By the transport's ranks.
struct Peers {
  std::vector<std::string> hosts;
  std::vector<int> unreachable;  // From this rank.
  bool all_connected = true;     // No rank has any that are unreachable. All ranks agree.
};

// Collective. It takes a moment, unless a peer is silent. Then it takes 5 s, or half of the
// options' timeout if that is less.
absl::StatusOr<Peers> DialPeers(const internal::TransportOptions& options);

}  // namespace ringattn::worker
