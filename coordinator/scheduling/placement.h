// How many ranks a job gets, which, and in what mesh. Pure.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/scheduling/cost.h"
#include "coordinator/scheduling/precision.h"

namespace ringattn::coordinator {

// How a job will run. It refers to the job, which must outlive it.
struct Placement {
  Precision precision;
  Cost cost;
  int ranks = 0;
  internal::Layout layout;
  int64_t bytes = 0;  // The most that any rank needs of its budget.
};

// What the ranks on `hosts` measured, as one. The slowest sets a ring's pace.
internal::Hardware Combine(const std::vector<internal::Hardware>& measured,
                           const std::map<int, std::string>& hosts);

// For a job that names no cp_size: from 1 to `live`.
int ChooseCpSize(const internal::ValidSpec& spec, Strategy strategy, const Cost& cost,
                 DeviceKind device, const internal::Hardware& hardware, int live);

// The fastest layout on as many ranks as the job names or can use well, or on more if it does not
// fit on those. Empty if the epoch lacks ranks that the job names, and RESOURCE_EXHAUSTED if it
// cannot fit. `beside_contexts` tells that resident contexts have been taken from the budgets.
absl::StatusOr<std::optional<Placement>> Place(const Job& job, const Epoch& epoch,
                                               bool beside_contexts = false);

// `count` of `candidates`, which come best first, on as few hosts as can be. A host's ranks are
// next to each other, so a ring enters and leaves it once.
std::vector<int> ChooseMembers(const std::vector<int>& candidates, int count,
                               const std::map<int, std::string>& hosts);

}  // namespace ringattn::coordinator
