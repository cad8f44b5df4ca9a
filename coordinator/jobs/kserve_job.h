// The KServe v2 protocol's two models, "attention" and "encoder", over the service's own jobs.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/jobs/caller.h"
#include "inference/kserve.pb.h"

namespace ringattn::coordinator {

// NOT_FOUND unless the service has that model.
absl::StatusOr<inference::ModelMetadataResponse> DescribeKServeModel(const Cluster& cluster,
                                                                     const std::string& name,
                                                                     const std::string& version);

// Counts so many bytes, beside the request's own, against the queue's memory.
using HoldBytes = std::function<absl::Status(int64_t bytes)>;

// As the functions of jobs.h. The protocol has no streams, so the whole response is kept in memory.
absl::StatusOr<v1::Report> RunInference(const Caller& caller,
                                        const inference::ModelInferRequest& request,
                                        inference::ModelInferResponse& response,
                                        const HoldBytes& hold);

}  // namespace ringattn::coordinator
