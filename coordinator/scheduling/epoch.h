// The ranks that jobs can be placed on.
#pragma once

#include <cstdint>
#include <map>
#include <stop_token>
#include <string>

#include "ringattn/plan/cost_model.h"

namespace ringattn::coordinator {

// One membership, connected by one transport.
struct Epoch {
  // Stops when that member's process is lost or leaves, which may be long after the epoch's end.
  std::stop_token DepartureOf(int rank) const {
    return departures.contains(rank) ? departures.at(rank) : std::stop_token();
  }

  std::string id;
  std::string transport;
  DeviceKind device = DeviceKind::kCpu;
  std::map<int, int64_t> budgets;  // The bytes that each member has for jobs.
  std::stop_token ended;
  std::map<int, std::string> hosts;
  int64_t inbox_bytes = 0;  // If above 0, jobs receive into this many bytes beside their budget.
  internal::Hardware hardware;
  bool whole = true;  // No rank is missing.
  std::map<int, KernelKind> best_kernels;
  std::map<int, std::stop_token> departures;
  bool retiring = false;    // It is about to end, and takes no more jobs that need its transport.
  double copy_seconds = 0;  // The longest that a member takes to stream the weights of one pass.
};

}  // namespace ringattn::coordinator
