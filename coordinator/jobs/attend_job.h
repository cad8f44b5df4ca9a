// How tensors reach the ranks and leave them, for the jobs that share Attend's streams.
#pragma once

#include <vector>

#include "coordinator/jobs/attempt.h"
#include "coordinator/jobs/row_owners.h"
#include "coordinator/requests/attend_request.h"

namespace ringattn::coordinator {

// Adds the job to the backlog, unless it would wait too long.
absl::StatusOr<Lease> AcceptAttention(const Caller& caller, const Job& job);

// Gives the ranks `task` and their inputs, computes, gives the client the results, and finishes the
// attempt. `keys` has the owners of the rows of K and V. `computed` hears how computing went.
absl::StatusOr<v1::Report> RunWithTensors(
    const Caller& caller, const TensorStream& stream, const AttendJob& job,
    const std::vector<Run>& keys, const internal::Task& task, Attempt& attempt,
    const std::function<void(const absl::Status&)>& computed = nullptr);

}  // namespace ringattn::coordinator
