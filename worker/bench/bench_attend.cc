#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "ringattn/timeline.h"
#include "worker/bench/attend_workload.h"
#include "worker/bench/bench.h"
#include "worker/bench/sample_check.h"
#include "worker/bench/timing.h"

namespace ringattn::worker {
namespace {

using internal::Layout;
using internal::ValidSpec;

// About three times the error that rounding causes, since the sample is small. The error of 8 bits
// varies less, and gets half as much again.
double SampleTolerance(const AttentionSpec& spec) {
  if (spec.sage) return 6e-2;
  return spec.dtype == DType::kF32 ? 1e-4 : spec.dtype == DType::kF16 ? 1e-3 : 8e-3;
}

// A few passes back to back, behind one that is not traced and lets the host get ahead.
absl::StatusOr<std::string> Trace(kernels::Device& device, const internal::Group& group,
                                  const Layout& layout, const AttendWorkload& work, int rank) {
  constexpr int kPasses = 3;
  const int capacity = kPasses * 3 * (layout.mesh.ring_size + internal::kMostHeadChunks + 2);
  ASSIGN_OR_RETURN(const std::unique_ptr<internal::Timeline> timeline,
                   internal::Timeline::Create(device, capacity));
  absl::Status status = work.Run();
  work.executor->Observe(timeline.get());
  for (int pass = 0; pass < kPasses && status.ok(); ++pass) status = work.Run();
  work.executor->Observe(nullptr);
  status.Update(Drain(device, group));
  RETURN_IF_ERROR(status);
  ASSIGN_OR_RETURN(const std::vector<internal::Interval> intervals, timeline->Read());
  return ToPerfettoJson(intervals, rank);
}

}  // namespace

absl::StatusOr<BenchTimes> BenchAttend(kernels::Device& device, const internal::Group& group,
                                       const ValidSpec& spec, const Layout& layout,
                                       const internal::ExecutorOptions& options, double seconds,
                                       bool trace) {
  const int rank = options.ring_share ? options.ring_share_rank : group.rank;
  const absl::StatusOr<AttendWorkload> work =
      PrepareAttend(device, group, spec, layout, options, rank);
  RETURN_IF_ERROR(AgreeToGoOn(device, group, work.status()));

  ASSIGN_OR_RETURN(BenchTimes times,
                   TimeCalls(device, group, seconds, [&] { return work->Run(); }));
  if (trace) {
    ASSIGN_OR_RETURN(times.trace, Trace(device, group, layout, *work, rank));
  }
  times.kernel = work->executor->kernel();
  times.flops = CountFlops(spec, layout, rank);
  ASSIGN_OR_RETURN(times.error,
                   SampleError(device, spec, layout, rank, options.ring_share, work->out));
  if (!(times.error <= SampleTolerance(*spec))) {
    return absl::InternalError(absl::StrCat("the output of rank ", rank,
                                            " is wrong: a sample has a relative error of ",
                                            times.error, ", above ", SampleTolerance(*spec)));
  }
  return times;
}

}  // namespace ringattn::worker
