#include "worker/bench/timing.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace ringattn::worker {
namespace {

constexpr double kWarmUpMs = 300;
constexpr double kMaxSeconds = 3600;
constexpr double kMinCalls = 3;
constexpr double kMaxCalls = 20'000;

absl::StatusOr<double> MaxOverRanks(kernels::Device& device, const internal::Group& group,
                                    double own) {
  ASSIGN_OR_RETURN(const std::vector<std::byte> bytes,
                   AllGather(device, group, std::as_bytes(std::span(&own, 1))));
  std::vector<double> all(group.size());
  std::memcpy(all.data(), bytes.data(), bytes.size());
  return *std::max_element(all.begin(), all.end());
}

int CallsIn(double total_ms, double call_ms, double fewest) {
  return static_cast<int>(std::clamp(std::ceil(total_ms / call_ms), fewest, kMaxCalls));
}

}  // namespace

absl::Status AgreeToGoOn(kernels::Device& device, const internal::Group& group,
                         const absl::Status& own) {
  const absl::StatusOr<double> failed = MaxOverRanks(device, group, own.ok() ? -1 : group.rank);
  RETURN_IF_ERROR(own);
  if (!failed.ok() || *failed < 0) return failed.status();
  return absl::CancelledError(absl::StrCat("rank ", *failed, " could not run the benchmark"));
}

absl::StatusOr<std::vector<double>> TimeBatch(kernels::Device& device, const internal::Group& group,
                                              int count, absl::FunctionRef<absl::Status()> call) {
  std::vector<std::unique_ptr<kernels::Event>> events(count + 1);
  for (std::unique_ptr<kernels::Event>& event : events) {
    ASSIGN_OR_RETURN(event, device.CreateEvent());
  }
  RETURN_IF_ERROR(events[0]->Record());
  for (int i = 0; i < count; ++i) {
    RETURN_IF_ERROR(call());
    RETURN_IF_ERROR(events[i + 1]->Record());
  }
  RETURN_IF_ERROR(Drain(device, group));
  std::vector<double> times(count);
  for (int i = 0; i < count; ++i) {
    ASSIGN_OR_RETURN(times[i], events[i + 1]->MillisecondsSince(*events[i]));
  }
  return times;
}

absl::StatusOr<BenchTimes> TimeCalls(kernels::Device& device, const internal::Group& group,
                                     double seconds, absl::FunctionRef<absl::Status()> call) {
  if (!(seconds > 0 && seconds <= kMaxSeconds)) {
    return absl::InvalidArgumentError(
        absl::StrCat("seconds is ", seconds, ", but must be above 0 and at most ", kMaxSeconds));
  }
  // The first call may load code, so it says nothing of the rate.
  RETURN_IF_ERROR(TimeBatch(device, group, 1, call).status());
  double call_ms = kWarmUpMs;
  for (double left_ms = kWarmUpMs; left_ms > 0;) {
    const int count = CallsIn(left_ms, call_ms, 1);
    ASSIGN_OR_RETURN(const std::vector<double> times, TimeBatch(device, group, count, call));
    ASSIGN_OR_RETURN(const double slowest_ms,
                     MaxOverRanks(device, group, std::reduce(times.begin(), times.end())));
    call_ms = std::max(slowest_ms / count, 1e-3);
    left_ms -= call_ms * count;
  }

  const int calls = CallsIn(seconds * 1e3, call_ms, kMinCalls);
  ASSIGN_OR_RETURN(std::vector<double> times, TimeBatch(device, group, calls, call));
  std::sort(times.begin(), times.end());
  return BenchTimes{.median_ms = (times[(calls - 1) / 2] + times[calls / 2]) / 2,
                    .min_ms = times.front(),
                    .max_ms = times.back(),
                    .calls = calls};
}

}  // namespace ringattn::worker
