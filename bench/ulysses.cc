// Usage: bench_ulysses [TOKENS HEADS RANKS [TRACE_FILE]]
// Times one rank's share of Ulysses on a GPU, with its transfers sent to itself: in one piece and
// in chunks of heads, in turn. Heads have a size of 128, in bf16.
#include <algorithm>
#include <fstream>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "ringattn/timeline.h"
#include "worker/bench/attend_workload.h"
#include "worker/bench/bench.h"

namespace ringattn {
namespace {

using internal::Interval;
using internal::Track;

constexpr int kRounds = 15;
constexpr int kPasses = 10;

// The milliseconds in which some interval is open: of any track, or with `compute_only` of that.
double Covered(std::vector<Interval> intervals, bool compute_only) {
  std::ranges::sort(intervals, {}, &Interval::begin_ms);
  double covered = 0;
  double end = 0;
  for (const Interval& interval : intervals) {
    if (compute_only && interval.track != Track::kCompute) continue;
    covered += std::max(interval.end_ms - std::max(interval.begin_ms, end), 0.0);
    end = std::max(end, interval.end_ms);
  }
  return covered;
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// For each round, the mean milliseconds of a pass.
struct Variant {
  worker::AttendWorkload work;
  std::vector<double> pass, compute, exposed;
  std::vector<Interval> last_trace;
};

absl::Status RunRound(kernels::Device& device, const internal::Group& group, Variant& variant) {
  ASSIGN_OR_RETURN(const auto timeline,
                   internal::Timeline::Create(device, kPasses * 4 * internal::kMostHeadChunks));
  ASSIGN_OR_RETURN(const auto begin, device.CreateEvent());
  ASSIGN_OR_RETURN(const auto end, device.CreateEvent());
  RETURN_IF_ERROR(variant.work.Run());
  variant.work.executor->Observe(timeline.get());
  RETURN_IF_ERROR(begin->Record());
  for (int pass = 0; pass < kPasses; ++pass) RETURN_IF_ERROR(variant.work.Run());
  RETURN_IF_ERROR(end->Record());
  variant.work.executor->Observe(nullptr);
  RETURN_IF_ERROR(Drain(device, group));
  ASSIGN_OR_RETURN(const double ms, end->MillisecondsSince(*begin));
  ASSIGN_OR_RETURN(variant.last_trace, timeline->Read());
  const double compute = Covered(variant.last_trace, true);
  variant.pass.push_back(ms / kPasses);
  variant.compute.push_back(compute / kPasses);
  variant.exposed.push_back((Covered(variant.last_trace, false) - compute) / kPasses);
  return absl::OkStatus();
}

absl::Status Compare(const AttentionSpec& given, int ranks, TransportKind kind, const char* path) {
  ASSIGN_OR_RETURN(const auto spec, internal::ValidSpec::From(given));
  ASSIGN_OR_RETURN(const auto device, kernels::OpenDevice({.kind = DeviceKind::kCuda}));
  ASSIGN_OR_RETURN(const auto transport, internal::Connect(*device, {.kind = kind}));
  const internal::Group group = {transport.get()};
  const internal::ExecutorOptions options = {.ring_share = true};
  const internal::Layout chunks = ChooseLayout(spec, ranks, Strategy::kUlysses);
  internal::Layout one_piece = chunks;
  one_piece.head_chunks = 1;
  // This checks a sample of the output against float64.
  RETURN_IF_ERROR(worker::BenchAttend(*device, group, spec, chunks, options, 0.05).status());

  Variant whole;
  Variant chunked;
  ASSIGN_OR_RETURN(whole.work, worker::PrepareAttend(*device, group, spec, one_piece, options, 0));
  ASSIGN_OR_RETURN(chunked.work, worker::PrepareAttend(*device, group, spec, chunks, options, 0));
  for (int round = 0; round < kRounds; ++round) {
    RETURN_IF_ERROR(RunRound(*device, group, whole));
    RETURN_IF_ERROR(RunRound(*device, group, chunked));
  }
  // A transfer beside a kernel may wait for processors, so its time is taken from the one piece.
  const double transfer = Median(whole.exposed);
  absl::PrintF("| %s | %s | %d | %.2f | %.2f | %.0f%% | %.2f | %.2f | %.2f | %.2f |\n",
               std::string(Name(kind)), given.sage ? "8 bits" : "exact",
               CountHeadChunks(spec, chunks), transfer, Median(chunked.exposed),
               100 * (1 - Median(chunked.exposed) / transfer), Median(whole.compute),
               Median(chunked.compute), Median(whole.pass), Median(chunked.pass));
  if (path != nullptr && !(std::ofstream(path) << ToPerfettoJson(chunked.last_trace, 0))) {
    return absl::InvalidArgumentError(absl::StrFormat("cannot write %s", path));
  }
  return absl::OkStatus();
}

absl::Status Main(int count, char** words) {
  AttentionSpec spec = {.heads = 40, .head_size = 128, .lengths = {75'600}};
  int ranks = 8;
  if (count != 1 && (count < 4 || count > 5 || !absl::SimpleAtoi(words[1], spec.lengths.data()) ||
                     !absl::SimpleAtoi(words[2], &spec.heads) ||
                     !absl::SimpleAtoi(words[3], &ranks) || ranks < 2)) {
    return absl::InvalidArgumentError("usage: bench_ulysses [TOKENS HEADS RANKS [TRACE_FILE]]");
  }
  std::cout << "| Transport | Attention | Chunks | Transfers, ms | Still exposed | Hidden "
               "| Kernels in one piece | In chunks | Pass in one piece | In chunks |\n";
  RETURN_IF_ERROR(Compare(spec, ranks, TransportKind::kPeerCopy, count == 5 ? words[4] : nullptr));
  RETURN_IF_ERROR(Compare(spec, ranks, TransportKind::kNccl, nullptr));
  spec.sage.emplace();
  return Compare(spec, ranks, TransportKind::kPeerCopy, nullptr);
}

}  // namespace
}  // namespace ringattn

int main(int argc, char** argv) {
  const absl::Status status = ringattn::Main(argc, argv);
  if (!status.ok()) std::cerr << "error: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
