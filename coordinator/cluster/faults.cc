#include "coordinator/cluster/faults.h"

#include <algorithm>
#include <functional>
#include <set>
#include <tuple>
#include <utility>

#include "coordinator/cluster/warnings.h"

namespace ringattn::coordinator {
namespace {

using Faults = std::map<int, std::string>;

// Takes out the rank with the most broken links, until none is left.
Faults CutOff(std::span<const ConnectReport> reports) {
  std::map<int, std::set<int>> broken;
  for (const ConnectReport& report : reports) {
    for (const int peer : report.unreachable) {
      if (std::ranges::count(reports, peer, &ConnectReport::rank) == 0) continue;
      broken[report.rank].insert(peer);
      broken[peer].insert(report.rank);
    }
  }
  const auto blame = [&](const ConnectReport& report) {
    const size_t links = broken[report.rank].size();
    return std::tuple(links > 0 && report.on_trial, links, report.rank);
  };
  for (Faults faults;;) {
    const int worst = std::ranges::max_element(reports, {}, blame)->rank;
    const std::set<int> peers = std::exchange(broken[worst], {});
    if (peers.empty()) return faults;
    for (const int peer : peers) broken[peer].erase(worst);
    faults[worst] = "it is cut off from " + ListRanks({peers.begin(), peers.end()});
  }
}

// The later half of the hosts, or of the ranks if there is one host.
std::set<int> LaterHalf(std::span<const ConnectReport> reports) {
  std::map<std::string, size_t> hosts;
  for (const ConnectReport& report : reports) hosts.try_emplace(report.host, hosts.size());
  const size_t kept = ((hosts.size() > 1 ? hosts.size() : reports.size()) + 1) / 2;
  std::set<int> half;
  for (size_t i = 0; i < reports.size(); ++i) {
    if ((hosts.size() > 1 ? hosts[reports[i].host] : i) >= kept) half.insert(reports[i].rank);
  }
  return half;
}

}  // namespace

Faults FindFaults(std::span<const ConnectReport> reports) {
  if (Faults faults = CutOff(reports); !faults.empty()) return faults;
  // Without that proof, the first of these that singles out some ranks. The last only halves the
  // search: ranks that it takes out wrongly come back at their first trial.
  const std::set<int> half = LaterHalf(reports);
  const std::function<bool(const ConnectReport&)> signs[] = {
      &ConnectReport::on_trial, [](const ConnectReport& report) { return !report.failure.empty(); },
      &ConnectReport::late,
      [&](const ConnectReport& report) {
        return reports.size() == 1 || half.contains(report.rank);
      }};
  Faults faults;
  for (const auto& sign : signs) {
    faults.clear();
    for (const ConnectReport& report : reports) {
      if (!sign(report)) continue;
      faults[report.rank] = report.failure.empty()
                                ? "the ranks did not connect with it within --connect-timeout"
                                : "it could not connect: " + report.failure;
    }
    if (!faults.empty() && faults.size() < reports.size()) break;
  }
  return faults;
}

}  // namespace ringattn::coordinator
