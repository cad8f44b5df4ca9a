#include "worker/tasks/task_runner.h"

#include <algorithm>
#include <memory>
#include <optional>

#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "daemon/log.h"
#include "daemon/process.h"
#include "daemon/wire.h"
#include "worker/routes/client_transfer.h"
#include "worker/tasks/task.h"
#include "worker/tasks/task_pacer.h"

namespace ringattn::worker {
namespace {

using internal::TaskCommand;
using internal::TaskReply;

absl::Status StreamEnded() { return absl::CancelledError("the task was cancelled"); }

class TaskRunner {
 public:
  TaskRunner(Rank& rank, const internal::Task& assignment, Ring* ring, TaskStream& stream,
             const std::stop_token& stop)
      : rank_(rank),
        assignment_(assignment),
        ring_(ring),
        stream_(stream),
        pacer_(*rank.device, rank.thread, assignment.slice_flops(), stop) {}

  ~TaskRunner() {
    if (task_ == nullptr) return;
    rank_.thread
        .Run([this] {
          task_.reset();
          return absl::OkStatus();
        })
        .IgnoreError();
  }

  absl::Status Run() {
    RETURN_IF_ERROR(Create());
    if (assignment_.at_once()) {
      RETURN_IF_ERROR(Compute(std::nullopt));
    } else {
      RETURN_IF_ERROR(Load());
      for (TaskCommand command; task_ != nullptr && layers_done_ < task_->layers();) {
        RETURN_IF_ERROR(Expect(TaskCommand::kCompute, command));
        RETURN_IF_ERROR(Compute(command.compute()));
      }
    }
    if (TaskCommand command; task_ != nullptr && transfer_) {
      RETURN_IF_ERROR(Expect(TaskCommand::kMove, command));
      RETURN_IF_ERROR(transfer_->Drain(task_->outputs()));
    }
    while (task_ != nullptr) {
      TaskReply reply;
      if (HasOutput()) RETURN_IF_ERROR(rank_.RunCopy([&] { return TakeOutput(reply); }));
      if (!HasOutput()) RETURN_IF_ERROR(rank_.thread.Run([&] { return Free(reply); }));
      RETURN_IF_ERROR(Send(reply));
    }
    return absl::OkStatus();
  }

  // A CUDA error may be sticky. To exit without a reply has the job run again on the other ranks.
  void ExitIfDeviceIsBroken() {
    // The device may wait for an exchange. A failed turn ends the epoch in any case.
    if (computing_ && ring_ != nullptr) ring_->transport.Abort();
    const absl::Status status = rank_.thread.Run([this] { return rank_.device->Synchronize(); });
    if (status.ok()) return;
    daemon::Exit(absl::InternalError(absl::StrCat("the device has failed: ", status.message())));
  }

 private:
  absl::Status Expect(TaskCommand::KindCase kind, TaskCommand& command) {
    if (!stream_.Read(command)) return StreamEnded();
    if (command.kind_case() == kind) return absl::OkStatus();
    return absl::InternalError(absl::StrCat("got command ", command.kind_case(), ", not ", kind));
  }

  absl::Status Send(const TaskReply& reply) {
    return stream_.Write(reply) ? absl::OkStatus() : StreamEnded();
  }

  absl::Status Create() {
    const internal::Task& task = assignment_;
    group_ = {.transport = ring_ != nullptr ? &ring_->transport : nullptr,
              .members = {},
              .pacer = task.slice_flops() > 0 ? &pacer_ : nullptr};
    const std::vector<int> members =
        ring_ != nullptr ? ring_->members : std::vector(task.ranks().begin(), task.ranks().end());
    for (const int rank : task.ranks()) {
      if (rank == rank_.options.rank) group_.rank = group_.size();
      group_.members.push_back(
          static_cast<int>(std::ranges::find(members, rank) - members.begin()));
    }
    const TaskContext context = {rank_, group_, task};
    if (task.has_attend()) task_ = MakeAttendTask(context);
    if (task.has_context()) task_ = MakeContextTask(context);
    if (task.has_encode()) task_ = MakeEncodeTask(context);
    if (task.has_bench()) task_ = MakeBenchTask(context);
    return task_ != nullptr ? absl::OkStatus() : absl::InternalError("the task has no kind");
  }

  // Issues a ticket. There is then a transfer, unless the client chooses the coordinator's route.
  absl::Status AwaitClient() {
    const internal::ClientTransfer& terms = assignment_.transfer();
    TaskReply reply;
    ASSIGN_OR_RETURN(const auto ticket, rank_.data_port->Issue(terms, *reply.mutable_ticket()));
    RETURN_IF_ERROR(Send(reply));
    TaskCommand command;
    RETURN_IF_ERROR(Expect(TaskCommand::kMove, command));
    ClientLink client = ticket->TakeLink();
    if (command.move() == v1::ROUTE_COORDINATOR) return absl::OkStatus();
    if (command.move() != client.route) {
      return absl::InvalidArgumentError(absl::StrCat("route is ", v1::Route_Name(command.move()),
                                                     ", but rank ", rank_.options.rank,
                                                     " has accepted no ticket on it"));
    }
    transfer_.emplace(rank_, terms, std::move(client), [this](bool ended, absl::Duration stalled) {
      TaskReply report;
      report.set_moved(ended);
      report.set_stalled_ms(absl::ToDoubleMilliseconds(stalled));
      return Send(report);
    });
    return absl::OkStatus();
  }

  absl::Status Load() {
    if (assignment_.has_transfer()) RETURN_IF_ERROR(AwaitClient());
    if (task_->wants_input()) RETURN_IF_ERROR(rank_.thread.Run([&] { return task_->Reserve(); }));
    if (transfer_) RETURN_IF_ERROR(transfer_->Fill(task_->inputs()));
    for (TaskCommand command; !transfer_ && task_->wants_input();) {
      RETURN_IF_ERROR(Expect(TaskCommand::kInput, command));
      RETURN_IF_ERROR(rank_.RunCopy([&] { return task_->Accept(command.input()); }));
    }
    RETURN_IF_ERROR(rank_.thread.Run([&] { return task_->Prepare(); }));
    TaskReply reply;
    reply.set_ready(task_->layers());
    return Send(reply);
  }

  // Runs so many layers, or with none given prepares the task and runs them all. The last layer's
  // reply has the first output, so a short task takes the device's thread once.
  absl::Status Compute(std::optional<int> layers) {
    const absl::Time queued = absl::Now();
    TaskReply reply;
    const auto compute = [&] {
      const absl::Time began = absl::Now();
      if (!layers) RETURN_IF_ERROR(task_->Prepare());
      const int count = layers.value_or(task_->layers());
      internal::Computed& computed = *reply.mutable_computed();
      const absl::Status status = task_->Compute(count, computed);
      if (group_.size() > 1 && ring_ != nullptr && !status.ok() && !absl::IsOutOfRange(status)) {
        ring_->failed.push_back(std::move(task_));
      }
      // The results of skipped arithmetic need not be finite.
      computed.set_stopped(pacer_.skipped());
      if (!computed.stopped() || !absl::IsOutOfRange(status)) RETURN_IF_ERROR(status);
      const absl::Duration aside = pacer_.TakeTimeAside();
      computed.set_waited_ms(absl::ToDoubleMilliseconds(began - queued + aside));
      computed.set_busy_ms(absl::ToDoubleMilliseconds(absl::Now() - began - aside));
      layers_done_ += count;
      const bool goes_on = !computed.stopped() && (layers_done_ < task_->layers() || transfer_);
      if (!goes_on && HasOutput()) RETURN_IF_ERROR(TakeOutput(reply));
      return goes_on || HasOutput() ? absl::OkStatus() : Free(reply);
    };
    const bool here = !layers && rank_.device->info().kind == DeviceKind::kCuda;
    computing_ = true;
    {
      const absl::MutexLockMaybe turn(ring_ != nullptr ? &ring_->turn : nullptr);
      RETURN_IF_ERROR(here ? rank_.thread.RunHereIfFree(compute) : rank_.thread.Run(compute));
    }
    computing_ = false;
    return Send(reply);
  }

  bool HasOutput() const { return !transfer_ && !pacer_.skipped() && task_->has_output(); }
  absl::Status TakeOutput(TaskReply& reply) { return task_->TakeOutput(*reply.mutable_output()); }

  // On the device's thread. It frees the task, and only then says that it is done: the coordinator
  // may give that memory to the next job at once.
  absl::Status Free(TaskReply& reply) {
    task_.reset();
    reply.set_done(true);
    return absl::OkStatus();
  }

  Rank& rank_;
  const internal::Task& assignment_;
  Ring* const ring_;
  TaskStream& stream_;
  TaskPacer pacer_;
  internal::Group group_;
  std::unique_ptr<Task> task_;
  std::optional<ClientTransfer> transfer_;
  int layers_done_ = 0;
  bool computing_ = false;
};

}  // namespace

bool RunTask(Rank& rank, const internal::Task& task, Ring* ring, TaskStream& stream,
             const std::stop_token& stop) {
  TaskRunner runner(rank, task, ring, stream, stop);
  const absl::Status status = runner.Run();
  if (status.ok() || absl::IsCancelled(status)) return status.ok();
  daemon::Log("job ", task.job(), ": failed: ", status.ToString());
  if (absl::IsInternal(status)) runner.ExitIfDeviceIsBroken();
  TaskReply reply;
  *reply.mutable_failure() = daemon::ToProto(status);
  stream.Write(reply);
  return false;
}

}  // namespace ringattn::worker
