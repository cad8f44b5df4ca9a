// How every benchmark is timed.
#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "worker/bench/bench.h"

namespace ringattn::worker {

// Collective. `own` if it failed, or else an error if another rank's did, so that all stop
// together.
absl::Status AgreeToGoOn(kernels::Device& device, const internal::Group& group,
                         const absl::Status& own);

// Collective. The milliseconds of each of `count` calls, queued back to back.
absl::StatusOr<std::vector<double>> TimeBatch(kernels::Device& device, const internal::Group& group,
                                              int count, absl::FunctionRef<absl::Status()> call);

// Collective. After a warm-up of at least 0.3 s, queues `call` back to back for about `seconds`, as
// often on every rank, and times each by the device's events. Sets the times and `calls`.
absl::StatusOr<BenchTimes> TimeCalls(kernels::Device& device, const internal::Group& group,
                                     double seconds, absl::FunctionRef<absl::Status()> call);

}  // namespace ringattn::worker
