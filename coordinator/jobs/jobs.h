// Runs each kind of call from its request to its last response, on the calling thread.
#pragma once

#include "coordinator/jobs/caller.h"
#include "ringattn/internal/bench.pb.h"

namespace ringattn::coordinator {

// Each gives the report, for the server to name, time and send.

absl::StatusOr<v1::Report> RunEncode(const Caller& caller, const v1::EncodeRequest& request,
                                     const Writer<v1::EncodeResponse>& write);

absl::StatusOr<v1::Report> RunAttend(const Caller& caller, const v1::AttendHeader& header,
                                     const TensorStream& stream);

absl::StatusOr<v1::Report> RunCreateContext(const Caller& caller,
                                            const v1::CreateContextRequest& request,
                                            v1::Context& created);
// It writes an Attend's responses, and then the context.
absl::StatusOr<v1::Report> RunAppendContext(const Caller& caller, const v1::ContextHeader& header,
                                            const TensorStream& stream);
absl::StatusOr<v1::Report> RunAttendContext(const Caller& caller, const v1::ContextHeader& header,
                                            const TensorStream& stream);

absl::StatusOr<v1::Report> RunBench(const Caller& caller, const internal::BenchRequest& request,
                                    internal::BenchResult& result);

// What the cost model makes of a job. Nothing runs.
absl::StatusOr<internal::PlanResult> RunPlan(const Cluster& cluster,
                                             const internal::PlanRequest& request);

}  // namespace ringattn::coordinator
