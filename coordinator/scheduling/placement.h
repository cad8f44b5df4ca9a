// How many ranks a job gets, which, and in what mesh. Pure.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/scheduling/sizing.h"
#include "ringattn/plan/cost_model.h"

namespace ringattn::coordinator {

// One membership, connected by one transport.
struct Epoch {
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
};

// The memory that one rank needs, with all that it receives into.
using BytesOfRank = std::function<int64_t(const internal::ValidSpec& spec,
                                          const internal::Layout& layout, int rank)>;

struct JobShape {
  const internal::ValidSpec& spec;
  Strategy strategy = Strategy::kAuto;
  Work work;
  BytesOfRank bytes;
  // For benchmarks: if above 0, the layout has this many ranks, of which one rank plays a part.
  int ring_share = 0;
};

struct Placement {
  internal::Layout layout;
  int64_t bytes = 0;  // The most that any rank needs of its budget.
};

// What the ranks on `hosts` measured, as one. The slowest sets a ring's pace.
internal::Hardware Combine(const std::vector<internal::Hardware>& measured,
                           const std::map<int, std::string>& hosts);

// For a job that names no cp_size: from 1 to `live`.
int ChooseCpSize(const internal::ValidSpec& spec, Strategy strategy, const Work& work,
                 DeviceKind device, const internal::Hardware& hardware, int live);

// The fastest layout on `ranks` ranks that fits, or else the ring. RESOURCE_EXHAUSTED if even that
// overflows a fixed inbox.
absl::StatusOr<Placement> Place(const JobShape& job, const Epoch& epoch, int ranks);

// `count` of `candidates`, which come best first, on as few hosts as can be. A host's ranks are
// next to each other, so a ring enters and leaves it once.
std::vector<int> ChooseMembers(const std::vector<int>& candidates, int count,
                               const std::map<int, std::string>& hosts);

}  // namespace ringattn::coordinator
