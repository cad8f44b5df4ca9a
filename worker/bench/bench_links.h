// Verifies and times the links between a job's ranks, through whatever transport joins them.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "ringattn/transports/transport.h"

namespace ringattn::worker {

struct IncomingLink {
  int from = 0;  // A rank of the job.
  TransportKind transport = TransportKind::kAuto;
  double bytes_per_second = 0;
  bool intact = false;
};

// Collective. Each rank sends messages of `bytes` to each other one, and gives the links into
// itself. A rank tries one direction of one link at a time, so that a slow one slows no other's
// trial. `seed` is the same on all ranks, and new each time, so that stale data cannot pass.
absl::StatusOr<std::vector<IncomingLink>> BenchLinks(kernels::Device& device,
                                                     const internal::Group& group, int64_t bytes,
                                                     uint64_t seed);

}  // namespace ringattn::worker
