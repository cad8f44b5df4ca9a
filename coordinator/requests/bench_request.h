// Turns the shape that `ringattn bench attend` or `ringattn plan` names into a spec.
#pragma once

#include "absl/status/statusor.h"
#include "ringattn/internal/bench.pb.h"
#include "ringattn/plan/valid_spec.h"

namespace ringattn::coordinator {

absl::StatusOr<internal::ValidSpec> BenchSpec(const internal::AttendBench& bench);

}  // namespace ringattn::coordinator
