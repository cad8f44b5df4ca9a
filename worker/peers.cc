#include "worker/peers.h"

#include <algorithm>
#include <future>
#include <iterator>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "base/host_name.h"
#include "base/status_macros.h"
#include "daemon/address.h"
#include "ringattn/transports/connect.h"

namespace ringattn::worker {
namespace {

// Enough for TCP to send its first packet three times.
constexpr absl::Duration kLongestDial = absl::Seconds(5);
constexpr absl::Duration kWatchPeriod = absl::Seconds(2);

}  // namespace

absl::StatusOr<Peers> Peers::Meet(const internal::TransportOptions& options) {
  Peers peers;
  peers.stop_ = options.stop;
  peers.patience_ = std::min(kLongestDial, absl::FromChrono(options.connect_timeout) / 2);
  // Nobody dials a rank that the coordinator sees on loopback, or through NAT at an address that is
  // not its own: NCCL finds its own way there.
  int port = 0;
  if (!daemon::Address{options.address}.IsLoopback()) {
    peers.listener_ = link::ListenTcp(options.address, port).value_or(link::Descriptor());
  }
  const std::string own = absl::StrCat(HostName(), "\n", options.address, "\n", port);
  ASSIGN_OR_RETURN(const std::vector<std::string> cards, internal::Meet(options, own));
  for (int rank = 0; rank < options.size; ++rank) {
    const std::vector<std::string> card = absl::StrSplit(cards[rank], '\n');
    peers.hosts_.push_back(card[0]);
    if (!absl::SimpleAtoi(card.back(), &port) || port == 0 || card[1] == options.address) continue;
    peers.targets_.try_emplace(card[1], Target{port}).first->second.ranks.push_back(rank);
  }
  return peers;
}

std::vector<int> Peers::FindUnreachable() const {
  const link::CancelCheck cancelled = [this, deadline = absl::Now() + patience_] {
    const bool over = stop_.stop_requested() || absl::Now() > deadline;
    return over ? absl::CancelledError() : absl::OkStatus();
  };
  std::map<std::string, std::future<absl::StatusOr<link::Descriptor>>> dials;
  for (const auto& [address, target] : targets_) {
    dials[address] = std::async(std::launch::async, link::DialTcp, address, target.port, cancelled);
  }
  std::vector<int> ranks;
  for (const auto& [address, target] : targets_) {
    if (!dials[address].get().ok()) std::ranges::copy(target.ranks, std::back_inserter(ranks));
  }
  std::ranges::sort(ranks);
  return ranks;
}

void Peers::Watch(const std::function<void(const std::vector<int>&)>& report) const {
  if (targets_.empty() && listener_.get() < 0) return;
  for (std::vector<int> before;;) {
    // The kernel answers each dial. Accepting them keeps its queue from filling.
    for (const absl::Time next = absl::Now() + kWatchPeriod; absl::Now() < next;) {
      if (stop_.stop_requested()) return;
      link::Accept(listener_).IgnoreError();
    }
    const std::vector<int> now = FindUnreachable();
    std::vector<int> twice;
    std::ranges::set_intersection(before, now, std::back_inserter(twice));
    if (!twice.empty() && !stop_.stop_requested()) report(twice);
    before = now;
  }
}

}  // namespace ringattn::worker
