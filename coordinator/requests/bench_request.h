// Validates what `ringattn bench` and `ringattn plan` ask for. Pure.
#pragma once

#include "absl/status/statusor.h"
#include "coordinator/requests/job.h"
#include "ringattn/internal/bench.pb.h"

namespace ringattn::coordinator {

absl::StatusOr<internal::ValidSpec> BenchSpec(const internal::AttendBench& bench);

// `ranks` is how many the service has. `model` may be null unless the request is for an Encode.
absl::StatusOr<Job> ParseBench(const internal::BenchRequest& request,
                               std::shared_ptr<const internal::ServedModel> model, int ranks,
                               DeviceKind device = DeviceKind::kCpu);

}  // namespace ringattn::coordinator
