// Whether a rank can reach each of its peers, found by dialling their hosts. A transport cannot
// say: its connecting fails for all ranks at once, and its exchanges wait for ever on a silent
// link.
#pragma once

#include <functional>
#include <map>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "link/sockets.h"
#include "ringattn/transports/transport.h"

namespace ringattn::worker {

// Ranks are the transport's. A rank can be dialled for as long as it keeps this.
class Peers {
 public:
  // Collective. `options.stop` ends all that follows, too.
  static absl::StatusOr<Peers> Meet(const internal::TransportOptions& options);

  const std::string& host(int rank) const { return hosts_[rank]; }

  // It takes a moment, unless a peer is silent. Then it takes 5 s, or half of the options' timeout
  // if that is less.
  std::vector<int> FindUnreachable() const;

  // Dials again and again, and reports the ranks that fail twice running.
  void Watch(const std::function<void(const std::vector<int>&)>& report) const;

 private:
  // One dial stands for all the ranks at an address.
  struct Target {
    int port = 0;
    std::vector<int> ranks;
  };

  std::stop_token stop_;
  absl::Duration patience_;
  link::Descriptor listener_;
  std::vector<std::string> hosts_;
  std::map<std::string, Target> targets_;
};

}  // namespace ringattn::worker
