#include "ringattn/timeline.h"

#include <chrono>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"

#ifdef RINGATTN_CUDA
#include "kernels/cuda/runtime.h"
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#define RINGATTN_NVTX
#endif
#endif

namespace ringattn::internal {
namespace {

class HostTimeline final : public Timeline {
 public:
  explicit HostTimeline(int capacity) : Timeline(capacity), times_(2 * capacity) {}

 private:
  absl::Status Mark(int index, void* /*stream*/) override {
    times_[index] = std::chrono::steady_clock::now();
    return absl::OkStatus();
  }
  absl::StatusOr<double> Milliseconds(int index) override {
    return std::chrono::duration<double, std::milli>(times_[index] - times_[0]).count();
  }

  std::vector<std::chrono::steady_clock::time_point> times_;
};

#ifdef RINGATTN_CUDA
class GpuTimeline final : public Timeline {
 public:
  GpuTimeline(kernels::Device& device, std::vector<kernels::cuda::UniqueEvent> events)
      : Timeline(static_cast<int>(events.size() / 2)),
        device_(device),
        events_(std::move(events)) {}

 private:
  absl::Status Mark(int index, void* stream) override {
    RETURN_IF_CUDA_ERROR(cudaEventRecord(
        events_[index].get(),
        stream != nullptr ? static_cast<cudaStream_t>(stream) : kernels::cuda::Activate(device_)));
    return absl::OkStatus();
  }
  absl::StatusOr<double> Milliseconds(int index) override {
    float elapsed = 0;
    RETURN_IF_CUDA_ERROR(cudaEventElapsedTime(&elapsed, events_[0].get(), events_[index].get()));
    return elapsed;
  }

  kernels::Device& device_;
  std::vector<kernels::cuda::UniqueEvent> events_;
};
#endif

std::string NameOf(const Interval& interval) {
  if (interval.step == kAllToAllStep) return "all-to-all";
  if (interval.step == kQuantisationStep) return "quantisation";
  if (interval.track == Track::kCompute) return absl::StrCat("step ", interval.step);
  return absl::StrCat("K/V for step ", interval.step + 1);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Timeline>> Timeline::Create([[maybe_unused]] kernels::Device& device,
                                                           int capacity) {
#ifdef RINGATTN_CUDA
  if (device.info().kind == DeviceKind::kCuda) {
    kernels::cuda::Activate(device);
    std::vector<kernels::cuda::UniqueEvent> events(2 * capacity);
    for (kernels::cuda::UniqueEvent& event : events) {
      ASSIGN_OR_RETURN(event, kernels::cuda::CreateEvent(kernels::cuda::Timing::kOn));
    }
    return std::make_unique<GpuTimeline>(device, std::move(events));
  }
#endif
  return std::make_unique<HostTimeline>(capacity);
}

int Timeline::Begin(Track track, int64_t bytes, void* stream) {
  const int interval = static_cast<int>(intervals_.size());
  if (interval < capacity_) {
    intervals_.push_back({track, step_, track == Track::kCompute ? chunk_ : 0, bytes});
    failure_.Update(Mark(2 * interval, stream));
  }
  return interval;
}

void Timeline::End(int interval, void* stream) {
  if (interval < capacity_) failure_.Update(Mark(2 * interval + 1, stream));
}

absl::StatusOr<std::vector<Interval>> Timeline::Read() {
  RETURN_IF_ERROR(failure_);
  for (int i = 0; i < std::ssize(intervals_); ++i) {
    ASSIGN_OR_RETURN(intervals_[i].begin_ms, Milliseconds(2 * i));
    ASSIGN_OR_RETURN(intervals_[i].end_ms, Milliseconds(2 * i + 1));
  }
  return intervals_;
}

std::string ToPerfettoJson(std::span<const Interval> intervals, int rank) {
  std::string json = absl::StrFormat(R"({"displayTimeUnit": "ms", "traceEvents": [
{"ph": "M", "name": "process_name", "pid": %1$d, "args": {"name": "rank %1$d"}},
{"ph": "M", "name": "thread_name", "pid": %1$d, "tid": 1, "args": {"name": "compute"}},
{"ph": "M", "name": "thread_name", "pid": %1$d, "tid": 2, "args": {"name": "transfer"}},
{"ph": "M", "name": "thread_name", "pid": %1$d, "tid": 3, "args": {"name": "side queue"}})",
                                     rank);
  for (const Interval& interval : intervals) {
    const bool compute = interval.track == Track::kCompute;
    absl::StrAppendFormat(
        &json,
        ",\n"
        R"({"ph": "X", "name": "%s", "cat": "%s", "pid": %d, "tid": %d, )"
        R"("ts": %.3f, "dur": %.3f, "args": {"step": %d, "chunk": %d, "bytes": %d}})",
        NameOf(interval), compute ? "compute" : "transfer", rank,
        compute ? 1 + interval.chunk % 2 * 2 : 2, interval.begin_ms * 1e3,
        (interval.end_ms - interval.begin_ms) * 1e3, interval.step, interval.chunk, interval.bytes);
  }
  return json + "\n]}\n";
}

NvtxRange::NvtxRange([[maybe_unused]] const char* name) {
#ifdef RINGATTN_NVTX
  nvtxRangePushA(name);
#endif
}

NvtxRange::~NvtxRange() {
#ifdef RINGATTN_NVTX
  nvtxRangePop();
#endif
}

}  // namespace ringattn::internal
