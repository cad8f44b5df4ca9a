// Timed runs of the service's own code paths, on random inputs that lie on the device.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "encoder/encoder.h"
#include "ringattn/executor.h"
#include "ringattn/rates.h"

namespace ringattn::worker {

// One rank's measurement.
struct BenchTimes {
  double median_ms = 0;
  double min_ms = 0;
  double max_ms = 0;
  int calls = 0;
  double flops = 0;  // This rank's useful work in one call.
  double error = 0;  // Relative L2 error of a sample of its output.
  KernelKind kernel = KernelKind::kAuto;
  std::string trace;  // If asked for: Perfetto JSON of a few more calls' kernels and transfers.
};

// Both are collective, time for about `seconds` after a warm-up, and fail if the sample is wrong.
absl::StatusOr<BenchTimes> BenchAttend(kernels::Device& device, const internal::Group& group,
                                       const internal::ValidSpec& spec,
                                       const internal::Layout& layout,
                                       const internal::ExecutorOptions& options, double seconds,
                                       bool trace = false);
absl::StatusOr<BenchTimes> BenchEncode(kernels::Device& device, const internal::Group& group,
                                       encoder::Model& model, const encoder::PassOptions& options,
                                       double seconds);

}  // namespace ringattn::worker
