// How a job shares its device with others, and learns that it is no longer wanted.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace ringattn::internal {

// Each rank paces itself. Ranks need not agree, because a job makes the same exchanges whether or
// not it does its arithmetic.
class Pacer {
 public:
  virtual ~Pacer() = default;

  // About how much arithmetic should run between two pauses.
  virtual double slice_flops() const = 0;

  // Comes before `flops` of arithmetic, and may first let work that uses no transport have the
  // device. False if the arithmetic is to be skipped, which leaves the results undefined.
  // `on_side_queue` says which of the device's queues is in use, before and after.
  virtual absl::StatusOr<bool> Admit(double flops, bool on_side_queue) = 0;

  // Calls `finish`, which waits for other ranks.
  virtual absl::Status AwaitPeers(absl::FunctionRef<absl::Status()> finish) = 0;
};

}  // namespace ringattn::internal
