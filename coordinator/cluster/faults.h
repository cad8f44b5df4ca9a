// Which ranks to go on without, when an epoch's members could not all connect. Pure.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

namespace ringattn::coordinator {

// How one member fared.
struct ConnectReport {
  int rank = 0;
  std::string host;
  bool on_trial = false;         // It was at fault before, and is being tried again.
  bool late = false;             // Others wait for it at the rendezvous.
  std::string failure;           // Empty if it has connected, or has not said.
  std::vector<int> unreachable;  // The members that it could not dial.
};

// At least one rank, each with the reason, as in "it cannot reach rank 2". Of several members,
// never all. `reports` is in the order of their ranks.
std::map<int, std::string> FindFaults(std::span<const ConnectReport> reports);

}  // namespace ringattn::coordinator
