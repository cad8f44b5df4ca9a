#include "coordinator/jobs/attempt.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "daemon/log.h"
#include "daemon/wire.h"
#include "ringattn/plan/workspace.h"

namespace ringattn::coordinator {
namespace {

using internal::TaskReply;

constexpr absl::Duration kAttachTimeout = absl::Seconds(30);

void ReportStrategy(Strategy asked, const internal::Mesh& mesh, v1::Report& report) {
  const Strategy shape = mesh.strategy();
  report.set_strategy(std::string(Name(asked == Strategy::kAuto ? shape : asked)));
  report.add_mesh(mesh.head_groups);
  report.add_mesh(mesh.ring_size);
  if (asked != Strategy::kAuto && asked != shape && mesh.ranks() > 1) {
    report.add_notes(absl::StrCat("strategy: these ranks and heads leave the ", report.strategy(),
                                  " mesh one dimension, as in ", std::string(Name(shape))));
  }
}

void ReportKernel(v1::Kernel asked, const std::vector<v1::Kernel>& ran, v1::Report& report) {
  const auto name = [](v1::Kernel kernel) { return std::string(Name(daemon::FromProto(kernel))); };
  // Ranks on different GPUs may run different kernels. The last in the order of dispatch counts.
  const auto [first, last] = std::ranges::minmax(ran);
  report.set_kernel(name(last));
  if (first != last) report.add_notes("kernel: some ranks ran " + name(first));
  if (asked != v1::KERNEL_AUTO && asked != last) {
    report.add_notes(absl::StrCat("kernel: ", name(asked),
                                  " does not take this job on this device, so ", name(last),
                                  " ran"));
  }
}

// It depends on no choice of ranks, so the scheduler is free to make any.
Precision PrecisionOn(const Epoch& epoch, const GangRequest& request) {
  return {request.spec, request.execution, WeakestKernel(epoch, request.cp_group)};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Attempt>> Attempt::Assemble(Cluster& cluster, const GangRequest& request,
                                                     CancelCheck cancelled) {
  const absl::Time start = absl::Now();
  const Strategy strategy = daemon::FromProto(request.execution.strategy());
  const auto worth = [&](const Epoch& epoch) {
    const int live = static_cast<int>(epoch.budgets.size());
    if (request.place) return live;
    return ChooseCpSize(PrecisionOn(epoch, request).spec(), strategy, request.work, epoch.device,
                        epoch.hardware, live);
  };
  Placement placement;  // The last one that the scheduler asks about is the one that it takes.
  const auto bytes = [&](const Epoch& epoch, int ranks) -> absl::StatusOr<int64_t> {
    const Precision precision = PrecisionOn(epoch, request);
    const JobShape job = {precision.spec(), strategy, request.work, request.bytes,
                          request.ring_share};
    ASSIGN_OR_RETURN(placement,
                     request.place ? request.place(epoch, ranks) : Place(job, epoch, ranks));
    return placement.bytes;
  };
  const Demand demand = {request.execution.cp_size(), request.cp_group, worth, bytes,
                         request.work.brief,          request.resident};
  ASSIGN_OR_RETURN(Reservation reservation, cluster.scheduler.Reserve(demand, cancelled));
  return std::unique_ptr<Attempt>(new Attempt(cluster, request, std::move(cancelled),
                                        std::move(reservation), placement.layout, start));
}

Attempt::Attempt(Cluster& cluster, const GangRequest& request, CancelCheck cancelled, Reservation reservation,
           const internal::Layout& layout, absl::Time start)
    : cluster_(cluster),
      request_(request),
      cancelled_(std::move(cancelled)),
      reservation_(std::move(reservation)),
      layout_(layout),
      precision_(PrecisionOn(*reservation_.epoch, request)),
      task_(absl::StrCat(request.job, ".", ++cluster.ids)),
      lines_(std::make_shared<TaskLines>(reservation_.ranks)),
      on_epoch_end_(reservation_.epoch->ended,
                    [this] { lines_->Fail(absl::UnavailableError("the job lost its ranks")); }),
      outputs_(size()),
      lap_start_(start) {
  timings_.set_queue_ms(Lap());
  cluster_.switchboard.Add(task_, lines_);
  for (const int rank : reservation_.ranks) {
    cluster_.membership.StartTask(reservation_.epoch->id, rank, task_);
  }
}

Attempt::~Attempt() {
  cluster_.switchboard.Remove(task_);
  if (finished_) return;
  lines_->Fail(absl::CancelledError("the job has ended"));
  if (const absl::Status cause = lines_->status(); absl::IsUnavailable(cause)) {
    cluster_.metrics.CountInterruption();
    daemon::Log("job ", task_, ": interrupted on ranks ", absl::StrJoin(reservation_.ranks, ","),
                " after ", absl::ToInt64Milliseconds(absl::Now() - placed_),
                " ms: ", cause.message());
  }
}

absl::Time Attempt::Deadline() const { return absl::Now() + cluster_.options.step_timeout; }

double Attempt::Lap() {
  const absl::Time now = absl::Now();
  return absl::ToDoubleMilliseconds(now - std::exchange(lap_start_, now));
}

absl::Status Attempt::Assign(int rank, internal::Task task) {
  task.mutable_ranks()->Add(reservation_.ranks.begin(), reservation_.ranks.end());
  daemon::SetLayout(layout_, task);
  task.set_kernel(request_.execution.kernel());
  precision_.Apply(task);
  internal::TaskCommand command;
  *command.mutable_task() = std::move(task);
  return Send(rank, command);
}

absl::Status Attempt::Send(int rank, const internal::TaskCommand& command) {
  return lines_->Send(rank, command, absl::Now() + kAttachTimeout);
}

absl::StatusOr<TaskReply> Attempt::Expect(int rank, TaskReply::KindCase kind) {
  ASSIGN_OR_RETURN(TaskReply reply, lines_->Receive(rank, Deadline()));
  if (reply.kind_case() == kind) return reply;
  return absl::InternalError(absl::StrCat("rank ", reservation_.ranks[rank], " sent reply ",
                                          reply.kind_case(), " in place of ", kind));
}

// It heeds no cancellation: every rank must take the same steps.
absl::StatusOr<std::vector<internal::Computed>> Attempt::Step(int slices) {
  internal::TaskCommand command;
  command.mutable_step()->set_slices(slices);
  for (int rank = 0; rank < size(); ++rank) RETURN_IF_ERROR(Send(rank, command));
  std::vector<internal::Computed> replies;
  for (int rank = 0; rank < size(); ++rank) {
    ASSIGN_OR_RETURN(const TaskReply reply, Expect(rank, TaskReply::kComputed));
    replies.push_back(reply.computed());
  }
  return replies;
}

absl::StatusOr<int> Attempt::AwaitReady() {
  int slices = 1;
  for (int rank = 0; rank < size(); ++rank) {
    ASSIGN_OR_RETURN(const TaskReply reply, Expect(rank, TaskReply::kReady));
    slices = std::max(slices, reply.ready().slices());
  }
  timings_.set_upload_ms(Lap());
  return slices;
}

absl::StatusOr<std::vector<internal::Computed>> Attempt::Compute(
    const std::function<absl::Status(int done, int slices)>& progress) {
  ASSIGN_OR_RETURN(const int slices, AwaitReady());
  const int stride = SlicesPerStep(request_.work, reservation_.epoch->device, size(), slices);
  const CancelCheck cancelled = [this] {
    RETURN_IF_ERROR(lines_->status());
    return cancelled_();
  };
  for (int done = 0;;) {
    ASSIGN_OR_RETURN(Lease turn, cluster_.scheduler.TakeTurn(reservation_, cancelled));
    timings_.set_queue_ms(timings_.queue_ms() + Lap());
    const int count = std::min(stride, slices - done);
    absl::StatusOr<std::vector<internal::Computed>> replies = Step(count);
    if (!replies.ok()) {
      // Other ranks may be left in an exchange, so the next turn must not find this transport.
      // A result that is not finite is reported after the last exchange, but can overtake a reply.
      const bool harmless = absl::IsOutOfRange(replies.status()) ||
                            (size() == 1 && (absl::IsInvalidArgument(replies.status()) ||
                                             absl::IsResourceExhausted(replies.status())));
      if (!harmless) {
        cluster_.membership.Abandon(reservation_.epoch->id,
                                    absl::StrCat(replies.status().message()));
      }
      return replies;
    }
    turn.reset();
    timings_.set_compute_ms(timings_.compute_ms() + Lap());
    done += count;
    if (done == slices) ReleaseSlot();
    RETURN_IF_ERROR(progress(done, slices));
    if (done == slices) {
      for (const internal::Computed& reply : *replies) kernels_.push_back(reply.kernel());
      return replies;
    }
  }
}

absl::Status Attempt::Read(int rank, int64_t bytes, std::string& to) {
  Output& output = outputs_[rank];
  while (bytes > 0) {
    if (output.used == output.bytes.size()) {
      ASSIGN_OR_RETURN(TaskReply reply, Expect(rank, TaskReply::kOutput));
      output = {std::move(*reply.mutable_output()), 0};
    }
    const size_t count = std::min<size_t>(bytes, output.bytes.size() - output.used);
    to.append(output.bytes, output.used, count);
    output.used += count;
    bytes -= count;
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Report> Attempt::Finish() {
  timings_.set_download_ms(Lap());
  for (int rank = 0; rank < size(); ++rank) {
    RETURN_IF_ERROR(Expect(rank, TaskReply::kDone).status());
  }
  finished_ = true;

  v1::Report report;
  report.set_cp_size(size());
  ReportStrategy(daemon::FromProto(request_.execution.strategy()), layout_.mesh, report);
  report.set_transport(reservation_.epoch->transport);
  ReportKernel(request_.execution.kernel(), kernels_, report);
  precision_.Report(report);
  report.mutable_ranks()->Add(reservation_.ranks.begin(), reservation_.ranks.end());
  *report.mutable_timings() = timings_;
  if (!request_.place) {
    report.set_exchanged_bytes(internal::ExchangedBytes(precision_.spec(), layout_));
  }
  return report;
}

}  // namespace ringattn::coordinator
