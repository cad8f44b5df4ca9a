#include "coordinator/jobs/attempt.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "coordinator/jobs/report.h"
#include "daemon/log.h"
#include "daemon/wire.h"

namespace ringattn::coordinator {
namespace {

using internal::TaskReply;

constexpr absl::Duration kOpenTimeout = absl::Seconds(30);

// A GPU does so little in about a millisecond, and waking a core that has gone idle can add a fifth
// of that. Under load batches are larger, so only a service with cores to spare spins.
constexpr double kMostFlopsToSpin = 2e11;
constexpr absl::Duration kLongestSpin = absl::Milliseconds(2);

// Whether a turn that failed so leaves no rank in an exchange. A result that is not finite is found
// after the last one.
bool LeavesTransportSound(const absl::Status& failure, int ranks) {
  return absl::IsOutOfRange(failure) ||
         (ranks == 1 && (absl::IsInvalidArgument(failure) || absl::IsResourceExhausted(failure) ||
                         absl::IsFailedPrecondition(failure)));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Attempt>> Attempt::Start(Caller caller, const Job& job,
                                                        Lease needed) {
  const absl::Time start = absl::Now();
  ASSIGN_OR_RETURN(Reservation reservation,
                   caller.cluster.scheduler.Reserve(job, caller.cancelled));
  return std::unique_ptr<Attempt>(
      new Attempt(std::move(caller), job, std::move(reservation), std::move(needed), start));
}

Attempt::Attempt(Caller caller, const Job& job, Reservation reservation, Lease needed,
                 absl::Time start)
    : caller_(std::move(caller)),
      job_(job),
      reservation_(std::move(reservation)),
      id_(absl::StrCat(caller_.job_id, ".", ++caller_.cluster.ids)),
      channel_(std::make_shared<TaskChannel>(reservation_.ranks)),
      on_epoch_end_(reservation_.epoch->ended,
                    [this] { channel_->Fail(absl::UnavailableError("the job lost its ranks")); }),
      latest_(size()),
      computed_(size()),
      lap_start_(start) {
  timings_.set_queue_ms(Lap());
  caller_.cluster.streams.Connect(
      reservation_.epoch, channel_,
      std::make_shared<std::pair<Lease, Lease>>(reservation_.memory, std::move(needed)));
}

Attempt::~Attempt() {
  if (finished_) return;
  channel_->Fail(absl::CancelledError("the job has ended"));
  if (const absl::Status cause = channel_->status(); absl::IsUnavailable(cause)) {
    caller_.cluster.metrics.CountInterruption();
    daemon::Log("job ", id_, ": interrupted on ranks ", absl::StrJoin(reservation_.ranks, ","),
                " after ", absl::ToInt64Milliseconds(absl::Now() - placed_),
                " ms: ", cause.message());
  }
}

double Attempt::Lap() {
  const absl::Time now = absl::Now();
  return absl::ToDoubleMilliseconds(now - std::exchange(lap_start_, now));
}

int Attempt::SlicesPerTurn(int slices) const {
  if (job_.short_calls) return slices;
  return coordinator::SlicesPerTurn(reservation_.placement->cost, reservation_.epoch->device,
                                    size(), slices);
}

absl::Status Attempt::Assign(int rank, internal::Task task) {
  const int layers = reservation_.placement->cost.passes;
  at_once_ = task.has_encode() && size() == 1 && SlicesPerTurn(layers) == layers;
  task.set_at_once(at_once_);
  task.set_job(id_);
  task.mutable_ranks()->Add(reservation_.ranks.begin(), reservation_.ranks.end());
  daemon::SetLayout(layout(), task);
  task.set_kernel(job_.execution.kernel());
  *task.mutable_attention() = daemon::ToProto(*reservation_.placement->precision.spec());
  task.set_bias_dtype(daemon::ToProto(job_.bias_dtype));
  internal::TaskCommand command;
  *command.mutable_task() = std::move(task);
  return Send(rank, command);
}

absl::Status Attempt::AssignAll(const internal::Task& task) {
  for (int rank = 0; rank < size(); ++rank) RETURN_IF_ERROR(Assign(rank, task));
  return absl::OkStatus();
}

absl::Status Attempt::Send(int rank, const internal::TaskCommand& command) {
  return channel_->Send(rank, command, absl::Now() + kOpenTimeout);
}

absl::StatusOr<TaskReply*> Attempt::Expect(int rank, bool (TaskReply::*has)() const) {
  TaskReply& reply = latest_[rank].reply;
  if (reply.ByteSizeLong() == 0) {
    ASSIGN_OR_RETURN(reply,
                     channel_->Receive(rank, absl::Now() + caller_.cluster.options.turn_timeout));
  }
  if ((reply.*has)()) return &reply;
  return absl::InternalError(
      absl::StrCat("rank ", reservation_.ranks[rank], " sent a reply out of order"));
}

absl::StatusOr<int> Attempt::AwaitReady() {
  int slices = 1;
  for (int rank = 0; rank < size() && !at_once_; ++rank) {
    ASSIGN_OR_RETURN(TaskReply* const reply, Expect(rank, &TaskReply::has_ready));
    slices = std::max(slices, reply->ready());
    reply->clear_ready();
  }
  timings_.set_upload_ms(Lap());
  return slices;
}

// It heeds no cancellation: every rank must run the same slices.
absl::Status Attempt::RunTurn(int slices) {
  internal::TaskCommand command;
  command.set_compute(slices);
  for (int rank = 0; rank < size() && !at_once_; ++rank) RETURN_IF_ERROR(Send(rank, command));
  if (at_once_ && reservation_.epoch->device == DeviceKind::kCuda &&
      reservation_.placement->cost.flops < kMostFlopsToSpin) {
    channel_->SpinForReply(0, absl::Now() + kLongestSpin);
  }
  double waited_ms = 0;
  for (int rank = 0; rank < size(); ++rank) {
    ASSIGN_OR_RETURN(TaskReply* const reply, Expect(rank, &TaskReply::has_computed));
    computed_[rank] = std::move(*reply->mutable_computed());
    reply->clear_computed();
    waited_ms = std::max(waited_ms, computed_[rank].waited_ms());
  }
  timings_.set_queue_ms(timings_.queue_ms() + waited_ms);
  timings_.set_compute_ms(timings_.compute_ms() + Lap() - waited_ms);
  return absl::OkStatus();
}

absl::Status Attempt::Compute(const Progress& progress) {
  ASSIGN_OR_RETURN(const int slices, AwaitReady());
  const int stride = SlicesPerTurn(slices);
  const CancelCheck cancelled = [this] {
    RETURN_IF_ERROR(channel_->status());
    return caller_.cancelled();
  };
  for (int done = 0; done < slices;) {
    Lease turn;
    if (!at_once_) {
      ASSIGN_OR_RETURN(turn, caller_.cluster.scheduler.TakeTurn(reservation_, cancelled));
      timings_.set_queue_ms(timings_.queue_ms() + Lap());
    }
    const int count = std::min(stride, slices - done);
    if (absl::Status status = RunTurn(count); !status.ok()) {
      if (!LeavesTransportSound(status, size())) {  // Before the next turn can find it.
        caller_.cluster.membership.Abandon(reservation_.epoch->id, absl::StrCat(status.message()));
      }
      return status;
    }
    turn.reset();
    done += count;
    if (done == slices) ReleaseSlot();
    if (progress) RETURN_IF_ERROR(progress(done, slices));
  }
  return absl::OkStatus();
}

absl::Status Attempt::Read(int rank, std::span<char> to) {
  size_t& read = latest_[rank].read;
  while (!to.empty()) {
    ASSIGN_OR_RETURN(TaskReply* const reply, Expect(rank, &TaskReply::has_output));
    const size_t count = reply->output().copy(to.data(), to.size(), read);
    to = to.subspan(count);
    read += count;
    if (read < reply->output().size()) continue;
    reply->clear_output();
    read = 0;
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Report> Attempt::Finish() {
  timings_.set_download_ms(Lap());
  for (int rank = 0; rank < size(); ++rank) {
    ASSIGN_OR_RETURN(const TaskReply* reply, Expect(rank, &TaskReply::has_done));
    if (reply->has_output()) return absl::InternalError("a rank sent too much output");
  }
  finished_ = true;
  v1::Report report = ReportOf(job_, reservation_, computed_);
  *report.mutable_timings() = timings_;
  return report;
}

}  // namespace ringattn::coordinator
