// The arithmetic and the memory that each kind of job asks of its ranks. Pure.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/scheduling/sizing.h"
#include "ringattn/internal/cluster.pb.h"
#include "ringattn/plan/sharding.h"
#include "ringattn/plan/valid_spec.h"

namespace ringattn::coordinator {

Work AttendWork(const internal::ValidSpec& spec);
int64_t AttendBytes(const internal::ValidSpec& spec, const internal::Layout& layout, int rank);

// The attention of one of the model's layers.
absl::StatusOr<internal::ValidSpec> EncodeSpec(const internal::ServedModel& model,
                                               std::vector<int64_t> lengths);
Work EncodeWork(const internal::ServedModel& model, const internal::ValidSpec& spec);
int64_t EncodeBytes(const internal::ServedModel& model, const internal::ValidSpec& spec,
                    const internal::Layout& layout, int rank);

}  // namespace ringattn::coordinator
