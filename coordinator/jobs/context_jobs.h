// Runs the calls about resident contexts, as jobs.h does the others.
#pragma once

#include <functional>
#include <string>

#include "coordinator/jobs/jobs.h"

namespace ringattn::coordinator {

struct ContextCall {
  Cluster& cluster;
  std::string job;    // Its id.
  std::string owner;  // Names the caller's credential.
  CancelCheck cancelled;
};

// False at the end of the client's stream.
using ContextReader = std::function<absl::StatusOr<bool>(v1::ContextRequest&)>;

absl::StatusOr<v1::Report> RunCreateContext(const ContextCall& call,
                                            const v1::CreateContextRequest& request,
                                            v1::Context& created);

absl::StatusOr<v1::Report> RunAppendContext(const ContextCall& call, const ContextReader& read,
                                            v1::Context& after);

absl::StatusOr<v1::Report> RunAttendContext(const ContextCall& call, const ContextReader& read,
                                            const Writer<v1::AttendResponse>& write);

}  // namespace ringattn::coordinator
