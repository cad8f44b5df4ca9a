// How tensors reach the ranks and leave them, for the jobs that share Attend's streams.
#pragma once

#include <vector>

#include "coordinator/jobs/attempt.h"
#include "coordinator/jobs/row_owners.h"
#include "coordinator/requests/attend_request.h"

namespace ringattn::coordinator {

// Adds the job to the backlog, unless it would wait too long.
absl::StatusOr<Lease> AcceptAttention(const Caller& caller, const Job& job);

struct TensorStream {
  const Caller& caller;
  const AttendReader& read;  // Its header has been read.
  const Writer<v1::AttendResponse>& write;
  bool wants_plan = false;
};

// Gives the ranks `task`, and then their inputs, by the route that it returns. `keys` has the
// owners of the rows of K and V.
absl::StatusOr<v1::Route> TakeInputs(const TensorStream& stream, const AttendJob& job,
                                     const std::vector<Run>& keys, const internal::Task& task,
                                     Attempt& attempt);

// Once it has computed. Finishes the attempt.
absl::StatusOr<v1::Report> GiveResults(const TensorStream& stream, const AttendJob& job,
                                       v1::Route route, Attempt& attempt);

}  // namespace ringattn::coordinator
