// Lets a client move an Attend's tensors to and from the ranks by itself.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/jobs/attempt.h"
#include "coordinator/jobs/row_owners.h"
#include "coordinator/requests/attend_request.h"

namespace ringattn::coordinator {

// Gives the ranks `task`, sends the client the plan with the ranks' tickets, and passes on the
// route that the client chooses.
absl::StatusOr<v1::Route> AgreeOnRoute(Cluster& cluster, const AttendJob& job,
                                       const std::vector<Run>& keys, internal::Task task,
                                       Attempt& attempt, const TensorStream& stream);

// Has the ranks take their inputs, or give their outputs, and waits until they have. It comes
// between turns, so a client that fails meanwhile leaves no rank in an exchange.
absl::Status MoveTensors(Attempt& attempt, v1::Route route, const Caller& caller);

}  // namespace ringattn::coordinator
