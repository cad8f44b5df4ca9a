// The rates that the cost model needs, measured in a fraction of a second.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "ringattn/plan/cost_model.h"
#include "ringattn/transports/transport.h"

namespace ringattn::internal {

struct TimedMessage {
  int64_t bytes = 0;
  double seconds = 0;
};

// A link's bytes a second, from the slope between two sizes of message, which leaves out what each
// costs whatever its size. Noise cannot make it more than half above the larger one's own rate.
double SlopeRate(const TimedMessage& small, const TimedMessage& large);

// Collective over all the transport's ranks, whose `hosts` are given. It gives this rank's own
// rates. One is 0 if there is no such link, or no memory for the trial.
absl::StatusOr<Hardware> MeasureRates(kernels::Device& device, Transport& transport,
                                      std::span<const std::string> hosts);

}  // namespace ringattn::internal
