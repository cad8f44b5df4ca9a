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

namespace ringattn::worker {
namespace {

using internal::TaskCommand;
using internal::TaskReply;

absl::Status StreamEnded() { return absl::CancelledError("the task was cancelled"); }

class TaskRunner {
 public:
  TaskRunner(Rank& rank, const internal::Task& assignment, TaskStream& stream)
      : rank_(rank), assignment_(assignment), stream_(stream) {}

  ~TaskRunner() {
    if (task_ == nullptr) return;
    rank_.thread
        .Run([this] {
          task_.reset();
          return absl::OkStatus();
        })
        .IgnoreError();
  }

  absl::Status Run(internal::Transport& transport, std::span<const int> members) {
    RETURN_IF_ERROR(Create(transport, members));
    if (assignment_.at_once()) {
      RETURN_IF_ERROR(Compute(std::nullopt));
    } else {
      RETURN_IF_ERROR(Load());
      for (TaskCommand command; task_ != nullptr && slices_done_ < task_->slices();) {
        RETURN_IF_ERROR(Expect(TaskCommand::kCompute, command));
        RETURN_IF_ERROR(Compute(command.compute()));
      }
    }
    if (TaskCommand command; transfer_) {
      RETURN_IF_ERROR(Expect(TaskCommand::kMove, command));
      RETURN_IF_ERROR(transfer_->Drain(task_->outputs()));
    }
    while (task_ != nullptr) {
      TaskReply reply;
      RETURN_IF_ERROR(rank_.thread.Run([&] { return TakeOutput(reply); }));
      RETURN_IF_ERROR(Send(reply));
    }
    return absl::OkStatus();
  }

  // A CUDA error may be sticky. To exit without a reply has the job run again on the other ranks.
  void ExitIfDeviceIsBroken() {
    // The device may wait for an exchange. A failed turn ends the epoch in any case.
    if (computing_) group_.transport->Abort();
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

  absl::Status Create(internal::Transport& transport, std::span<const int> members) {
    const internal::Task& task = assignment_;
    group_ = {.transport = &transport, .members = {}};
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
    const internal::ClientTransfer& terms = assignment_.attend().transfer();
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
    transfer_.emplace(rank_, terms, std::move(client), [this](bool ended) {
      TaskReply report;
      report.set_moved(ended);
      return Send(report);
    });
    return absl::OkStatus();
  }

  absl::Status Load() {
    if (assignment_.attend().has_transfer()) RETURN_IF_ERROR(AwaitClient());
    if (task_->wants_input()) RETURN_IF_ERROR(rank_.thread.Run([&] { return task_->Reserve(); }));
    if (transfer_) RETURN_IF_ERROR(transfer_->Fill(task_->inputs()));
    for (TaskCommand command; !transfer_ && task_->wants_input();) {
      RETURN_IF_ERROR(Expect(TaskCommand::kInput, command));
      RETURN_IF_ERROR(rank_.thread.Run([&] { return task_->Accept(command.input()); }));
    }
    RETURN_IF_ERROR(rank_.thread.Run([&] { return task_->Prepare(); }));
    TaskReply reply;
    reply.set_ready(task_->slices());
    return Send(reply);
  }

  // Runs so many slices, or with none given prepares the task and runs them all. The last slice's
  // reply has the first output, so a short task takes the device's thread once.
  absl::Status Compute(std::optional<int> slices) {
    const absl::Time queued = absl::Now();
    TaskReply reply;
    const auto compute = [&] {
      reply.mutable_computed()->set_waited_ms(absl::ToDoubleMilliseconds(absl::Now() - queued));
      if (!slices) RETURN_IF_ERROR(task_->Prepare());
      const int count = slices.value_or(task_->slices());
      RETURN_IF_ERROR(task_->Compute(count, *reply.mutable_computed()));
      slices_done_ += count;
      return slices_done_ < task_->slices() || transfer_ ? absl::OkStatus() : TakeOutput(reply);
    };
    const bool here = !slices && rank_.device->info().kind == DeviceKind::kCuda;
    computing_ = true;
    RETURN_IF_ERROR(here ? rank_.thread.RunHereIfFree(compute) : rank_.thread.Run(compute));
    computing_ = false;
    return Send(reply);
  }

  // On the device's thread. After the last piece it frees the task, and only then says so: the
  // coordinator may give that memory to the next job at once.
  absl::Status TakeOutput(TaskReply& reply) {
    const auto has_output = [this] { return !transfer_ && task_->has_output(); };
    if (has_output()) RETURN_IF_ERROR(task_->TakeOutput(*reply.mutable_output()));
    if (has_output()) return absl::OkStatus();
    task_.reset();
    reply.set_done(true);
    return absl::OkStatus();
  }

  Rank& rank_;
  const internal::Task& assignment_;
  TaskStream& stream_;
  internal::Group group_;
  std::unique_ptr<Task> task_;
  std::optional<ClientTransfer> transfer_;
  int slices_done_ = 0;
  bool computing_ = false;
};

}  // namespace

void RunTasks(Rank& rank, internal::Transport& transport, std::span<const int> members,
              TaskStream& stream) {
  absl::Status status;
  for (TaskCommand command; status.ok() && stream.Read(command);) {
    TaskRunner runner(rank, command.task(), stream);
    status = runner.Run(transport, members);
    if (status.ok() || absl::IsCancelled(status)) continue;
    daemon::Log("job ", command.task().job(), ": failed: ", status.ToString());
    if (absl::IsInternal(status)) runner.ExitIfDeviceIsBroken();
    TaskReply reply;
    *reply.mutable_failure() = daemon::ToProto(status);
    stream.Write(reply);
  }
  stream.Finish();
}

}  // namespace ringattn::worker
