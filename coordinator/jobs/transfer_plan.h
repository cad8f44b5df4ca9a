// Which bytes of an Attend's tensors each rank takes and gives. Pure.
#pragma once

#include <string>
#include <vector>

#include "coordinator/jobs/row_owners.h"
#include "coordinator/requests/attend_request.h"
#include "daemon/address.h"
#include "ringattn/plan/sharding.h"

namespace ringattn::coordinator {

// Without tickets and addresses. It has no ranks if the rows are too scattered to list.
// `keys` has the owners of the rows of K and V.
v1::TransferPlan PlanTransfers(const AttendJob& job, const std::vector<Run>& keys,
                               const internal::Layout& layout);

// Where a rank's data port listens: on loopback, unless the coordinator itself listens beyond that.
// `rank` is the address that the worker dialled from.
std::string DataHost(const daemon::Address& coordinator, const std::string& rank);

}  // namespace ringattn::coordinator
