// How tensors pass through the coordinator, for the jobs that share Attend's streams.
#pragma once

#include <vector>

#include "coordinator/jobs/attempt.h"
#include "coordinator/jobs/row_owners.h"
#include "coordinator/requests/attend_request.h"

namespace ringattn::coordinator {

// Adds the job to the backlog, unless it would wait too long.
absl::StatusOr<Lease> AcceptAttention(const Caller& caller, const Job& job);

// Reads the client's chunks to their end. `keys` has the owners of the rows of K and V.
absl::Status ScatterInputs(const AttendJob& job, const std::vector<Run>& keys, Attempt& attempt,
                           const AttendReader& read);

// Sends the results' header, and then their chunks.
absl::Status GatherResults(const AttendJob& job, Attempt& attempt,
                           const Writer<v1::AttendResponse>& write);

}  // namespace ringattn::coordinator
