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

// For one thread at a time.
template <typename Response>
using Writer = std::function<absl::Status(const Response&)>;

// The streams of a call with tensors, after its header.
struct TensorStream {
  std::function<absl::StatusOr<bool>(v1::AttendRequest&)> read;  // False at their end.
  Writer<v1::AttendResponse> write;
  bool wants_plan = false;
};

}  // namespace ringattn::coordinator
