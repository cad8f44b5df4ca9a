// Takes one batch of sequences through the model, and again if it loses a rank.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/cluster.h"
#include "coordinator/jobs/attempt.h"

namespace ringattn::coordinator {

struct BatchWork {
  const std::string& job;  // The id of its oldest call.
  const internal::ServedModel& model;
  const v1::EncodeRequest& options;  // All but its sequences.
  std::span<const v1::Sequence* const> sequences;
  bool brief = false;  // See Work.
  CancelCheck cancelled;
  std::function<absl::Status(int done, int slices)> progress;
  // Reads all of the attempt's output: hidden rows from every rank, or vectors from the first.
  std::function<absl::Status(Attempt& attempt)> collect;
};

absl::StatusOr<v1::Report> RunBatch(Cluster& cluster, const BatchWork& work);

}  // namespace ringattn::coordinator
