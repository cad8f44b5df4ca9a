#include "worker/peers.h"

#include <algorithm>
#include <future>
#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "daemon/address.h"
#include "link/sockets.h"
#include "ringattn/transports/connect.h"

namespace ringattn::worker {
namespace {

// Enough for TCP to send its first packet three times.
constexpr absl::Duration kLongestDial = absl::Seconds(5);

bool Answers(const std::string& address, int port, absl::Time deadline,
             const std::stop_token& stop) {
  const auto cancelled = [&] {
    return stop.stop_requested() || absl::Now() > deadline ? absl::CancelledError()
                                                           : absl::OkStatus();
  };
  return link::DialTcp(address, port, cancelled).ok();
}

}  // namespace

absl::StatusOr<Peers> DialPeers(const internal::TransportOptions& options) {
  // Nobody dials a rank that the coordinator sees on loopback, or through NAT at an address that is
  // not its own: NCCL finds its own way there. The kernel answers, so nothing need accept.
  int port = 0;
  link::Descriptor listener;
  if (!daemon::Address{options.address}.IsLoopback()) {
    listener = link::ListenTcp(options.address, port).value_or(link::Descriptor());
  }
  ASSIGN_OR_RETURN(
      const std::vector<std::string> cards,
      Meet(options, absl::StrCat(internal::HostName(), "\n", options.address, "\n", port)));

  const absl::Time deadline =
      absl::Now() + std::min(kLongestDial, absl::FromChrono(options.connect_timeout) / 2);
  Peers peers;
  std::map<std::string, std::shared_future<bool>> by_address;  // One dial for all of its ranks.
  std::map<int, std::shared_future<bool>> by_rank;
  for (int rank = 0; rank < options.size; ++rank) {
    const std::vector<std::string> card = absl::StrSplit(cards[rank], '\n');
    peers.hosts.push_back(card[0]);
    if (!absl::SimpleAtoi(card.back(), &port) || port == 0 || card[1] == options.address) continue;
    std::shared_future<bool>& dial = by_address[card[1]];
    if (!dial.valid()) {
      dial = std::async(std::launch::async, Answers, card[1], port, deadline, options.stop);
    }
    by_rank[rank] = dial;
  }
  for (const auto& [rank, dial] : by_rank) {
    if (!dial.get()) peers.unreachable.push_back(rank);
  }
  // This also keeps each rank listening until all have dialled.
  ASSIGN_OR_RETURN(const std::vector<std::string> outcomes,
                   Meet(options, peers.unreachable.empty() ? "" : "cut off"));
  peers.all_connected = std::ranges::all_of(outcomes, &std::string::empty);
  return peers;
}

}  // namespace ringattn::worker
