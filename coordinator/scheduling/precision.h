// Whether a job runs in 8 bits. All its ranks must agree, and its memory depends on it. Pure.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "coordinator/scheduling/epoch.h"
#include "ringattn/v1/ringattn.pb.h"

namespace ringattn::coordinator {

// The first in the order of dispatch that the rank can run.
KernelKind BestKernel(const v1::Rank& rank);

// The last, in that order, of the best kernels of `group`, or of the whole epoch if it is empty.
KernelKind WeakestKernel(const Epoch& epoch, std::span<const int> group);

class Precision {
 public:
  // `exact` outlives this. `weakest` is of all the ranks that the job may get.
  Precision(const internal::ValidSpec& exact, const v1::Execution& execution, KernelKind weakest);

  // The job as it will run.
  const internal::ValidSpec& spec() const { return quantised_ ? *quantised_ : *exact_; }

  // For a v1::Report or a PlanResult.
  template <typename Message>
  void Report(Message& message) const {
    message.set_precision(quantised_ ? "sage" : "exact");
    if (obstacle_) message.add_notes("sage: " + *obstacle_ + ", so attention is exact");
  }

 private:
  const internal::ValidSpec* exact_;
  std::optional<internal::ValidSpec> quantised_;
  std::optional<std::string> obstacle_;
};

}  // namespace ringattn::coordinator
