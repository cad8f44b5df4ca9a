#include "coordinator/jobs/attempt.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "coordinator/jobs/report.h"
#include "daemon/log.h"
#include "daemon/wire.h"
#include "daemon/wire_mask.h"

namespace ringattn::coordinator {
namespace {

using internal::TaskReply;

constexpr absl::Duration kOpenTimeout = absl::Seconds(30);
constexpr absl::Duration kCancelPoll = absl::Milliseconds(10);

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
                   caller.cluster.scheduler.Reserve(job, caller.cancelled, caller.requester));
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
      in_ring_(job.UsesRing(size())),
      latest_(size()),
      computed_(size()),
      lap_start_(start) {
  timings_.set_queue_ms(Lap());
  const auto lose = [this] { channel_->Fail(absl::UnavailableError("the job lost its ranks")); };
  if (in_ring_) on_loss_.emplace_back(reservation_.epoch->ended, lose);
  for (const int rank : reservation_.ranks) {
    on_loss_.emplace_back(reservation_.epoch->DepartureOf(rank), lose);
  }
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

int Attempt::LayersPerTurn(int layers) const {
  if (job_.short_calls) return layers;
  return coordinator::LayersPerTurn(reservation_.placement->cost, reservation_.epoch->device,
                                    size(), layers);
}

absl::Status Attempt::Assign(int rank, internal::Task task) {
  const int layers = reservation_.placement->cost.passes;
  at_once_ = task.has_encode() && size() == 1 && LayersPerTurn(layers) == layers;
  benchmark_ = task.has_bench();
  task.set_at_once(at_once_);
  if (in_ring_) task.set_epoch(reservation_.epoch->id);
  if (!benchmark_) task.set_slice_flops(SliceFlops(job_, *reservation_.epoch));
  task.set_job(id_);
  task.mutable_ranks()->Add(reservation_.ranks.begin(), reservation_.ranks.end());
  daemon::SetLayout(layout(), task);
  task.set_kernel(job_.execution.kernel());
  *task.mutable_attention() = daemon::ToProto(*reservation_.placement->precision.spec());
  daemon::AddBlockMask(job_.spec, *task.mutable_attention());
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

absl::Status Attempt::SendAll(const internal::TaskCommand& command) {
  for (int rank = 0; rank < size(); ++rank) RETURN_IF_ERROR(Send(rank, command));
  return absl::OkStatus();
}

absl::StatusOr<TaskReply*> Attempt::Expect(int rank, bool (TaskReply::*has)() const,
                                           absl::Time deadline) {
  TaskReply& reply = latest_[rank].reply;
  if (reply.ByteSizeLong() == 0) {
    deadline = std::min(deadline, absl::Now() + caller_.cluster.options.turn_timeout);
    ASSIGN_OR_RETURN(reply, channel_->Receive(rank, deadline));
  }
  if ((reply.*has)()) return &reply;
  return absl::InternalError(
      absl::StrCat("rank ", reservation_.ranks[rank], " sent a reply out of order"));
}

absl::StatusOr<int> Attempt::AwaitReady() {
  int layers = 1;
  for (int rank = 0; rank < size() && !at_once_; ++rank) {
    ASSIGN_OR_RETURN(TaskReply* const reply, Expect(rank, &TaskReply::has_ready));
    layers = std::max(layers, reply->ready());
    reply->clear_ready();
  }
  timings_.set_upload_ms(Lap());
  return layers;
}

absl::StatusOr<Lease> Attempt::TakeTurn() {
  if (at_once_) return Lease();
  const CancelCheck cancelled = [this] {
    RETURN_IF_ERROR(channel_->status());
    return caller_.cancelled();
  };
  Turns::Lane lane = Turns::Lane::kRing;
  if (!in_ring_) {
    const bool sliced = reservation_.placement->cost.flops > SliceFlops(job_, *reservation_.epoch);
    lane = sliced ? Turns::Lane::kLong : Turns::Lane::kShort;
  }
  absl::StatusOr<Lease> turn = caller_.cluster.turns.Take(
      lane, reservation_.ranks, {caller_.requester->client(), job_.execution.priority()},
      cancelled);
  timings_.set_queue_ms(timings_.queue_ms() + Lap());
  return turn;
}

void Attempt::StopRanks() {
  for (const int rank : reservation_.ranks) caller_.cluster.membership.StopTask(rank, id_);
}

absl::Status Attempt::AwaitRanks(int layers, absl::Time deadline, absl::Status& unwanted) {
  internal::TaskCommand command;
  command.set_compute(layers);
  if (!at_once_) RETURN_IF_ERROR(SendAll(command));
  if (at_once_ && reservation_.epoch->device == DeviceKind::kCuda &&
      reservation_.placement->cost.flops < kMostFlopsToSpin) {
    channel_->SpinForReply(0, absl::Now() + kLongestSpin);
  }
  for (int rank = 0; rank < size(); ++rank) {
    while (unwanted.ok() && absl::Now() < deadline &&
           !channel_->AwaitReply(rank, std::min(deadline, absl::Now() + kCancelPoll))) {
      unwanted = caller_.cancelled();
      if (!unwanted.ok()) StopRanks();
    }
    ASSIGN_OR_RETURN(TaskReply* const reply, Expect(rank, &TaskReply::has_computed, deadline));
    computed_[rank] = std::move(*reply->mutable_computed());
    reply->clear_computed();
  }
  return absl::OkStatus();
}

// Ranks that are stopped still make all the turn's exchanges, which leaves the transport sound.
absl::Status Attempt::RunTurn(int layers) {
  caller_.requester->computing_ranks += size();
  const absl::Cleanup ended = [this] { caller_.requester->computing_ranks -= size(); };
  const absl::Time deadline = absl::Now() + caller_.cluster.options.turn_timeout;
  absl::Status unwanted;
  if (const absl::Status failure = AwaitRanks(layers, deadline, unwanted); !failure.ok()) {
    StopRanks();
    // Before the next turn can find the transport. A new epoch also ends a worker that hangs.
    if (in_ring_ ? !LeavesTransportSound(failure, size()) : absl::Now() >= deadline) {
      caller_.cluster.membership.Abandon(reservation_.epoch->id, absl::StrCat(failure.message()));
    }
    return unwanted.ok() ? failure : unwanted;
  }
  double waited_ms = 0;
  for (const internal::Computed& rank : computed_) {
    if (rank.stopped()) {
      return unwanted.ok() ? absl::UnavailableError("a rank has stopped the job") : unwanted;
    }
    waited_ms = std::max(waited_ms, rank.waited_ms());
    busy_ms_ += rank.busy_ms();
  }
  const double lap = Lap();
  waited_ms = std::min(waited_ms, lap);  // A task that runs at once may wait before the lap begins.
  timings_.set_queue_ms(timings_.queue_ms() + waited_ms);
  timings_.set_compute_ms(timings_.compute_ms() + lap - waited_ms);
  return absl::OkStatus();
}

absl::Status Attempt::Compute(const Progress& progress) {
  ASSIGN_OR_RETURN(const int layers, AwaitReady());
  const int stride = LayersPerTurn(layers);
  for (int done = 0; done < layers;) {
    const int count = std::min(stride, layers - done);
    ASSIGN_OR_RETURN(Lease turn, TakeTurn());
    RETURN_IF_ERROR(RunTurn(count));
    turn.reset();
    done += count;
    if (done == layers) ReleaseSlot();
    if (progress) RETURN_IF_ERROR(progress(done, layers));
  }
  if (const double flops = reservation_.placement->cost.flops; flops > 0 && !benchmark_) {
    Work work = {.flops = flops};
    if (job_.model != nullptr) {
      work.kind = Work::kModel;
      work.passes =
          DepthOf(*job_.model, job_.extent) * static_cast<double>(reservation_.ranks.size());
    }
    caller_.cluster.backlog.Learn(work, busy_ms_ / 1000);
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
