// The call that a job runs for.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "coordinator/cluster.h"

namespace ringattn::coordinator {

struct Caller {
  // The same, for a part of its job that may be given up for more reasons.
  Caller Until(CancelCheck given_up) const {
    return {cluster, job_id, std::move(given_up), owner, requester};
  }

  Cluster& cluster;
  std::string job_id;
  CancelCheck cancelled;
  std::string owner;  // Names its credential, for a call about a context.
  std::shared_ptr<Requester> requester = std::make_shared<Requester>();
};

// False at the end of the client's stream.
template <typename Request>
using Reader = std::function<absl::StatusOr<bool>(Request&)>;
using AttendReader = Reader<v1::AttendRequest>;

// For one thread at a time.
template <typename Response>
using Writer = std::function<absl::Status(const Response&)>;

}  // namespace ringattn::coordinator
