// Runs each kind of call from its request to its last response, on the calling thread.
#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/cluster.h"
#include "ringattn/internal/bench.pb.h"
#include "ringattn/v1/ringattn.pb.h"

namespace ringattn::coordinator {

// False at the end of the client's stream.
using AttendReader = std::function<absl::StatusOr<bool>(v1::AttendRequest&)>;

template <typename Response>
using Writer = std::function<absl::Status(const Response&)>;

// All three give the report, for the caller to name, time and send. `cancelled` may be called from
// any thread, and `write` from one at a time.

absl::StatusOr<v1::Report> RunAttend(Cluster& cluster, const std::string& id,
                                     const AttendReader& read,
                                     const Writer<v1::AttendResponse>& write,
                                     const CancelCheck& cancelled);

absl::StatusOr<v1::Report> RunEncode(Cluster& cluster, const std::string& id,
                                     const v1::EncodeRequest& request,
                                     const Writer<v1::EncodeResponse>& write,
                                     const CancelCheck& cancelled);

absl::StatusOr<v1::Report> RunBench(Cluster& cluster, const std::string& id,
                                    const internal::BenchRequest& request,
                                    internal::BenchResult& result, const CancelCheck& cancelled);

// What the cost model makes of a job. Nothing runs.
absl::StatusOr<internal::PlanResult> RunPlan(const Cluster& cluster,
                                             const internal::PlanRequest& request);

}  // namespace ringattn::coordinator
