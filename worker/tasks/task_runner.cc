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
  TaskRunner(Rank& rank, TaskStream& stream) : rank_(rank), stream_(stream) {}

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
    RETURN_IF_ERROR(Expect(TaskCommand::kTask, assignment_));
    RETURN_IF_ERROR(Create(transport, members));
    if (assignment_.task().attend().has_transfer()) RETURN_IF_ERROR(AwaitClient());
    RETURN_IF_ERROR(Load());
    RETURN_IF_ERROR(Compute());
    if (TaskCommand command; transfer_) {
      RETURN_IF_ERROR(Expect(TaskCommand::kMove, command));
      RETURN_IF_ERROR(transfer_->Drain(task_->outputs()));
    }
    TaskReply reply;
    while (!transfer_ && task_->has_output()) {
      RETURN_IF_ERROR(rank_.thread.Run([&] { return task_->TakeOutput(*reply.mutable_output()); }));
      RETURN_IF_ERROR(Send(reply));
    }
    reply.mutable_done();
    return Send(reply);
  }

  // A CUDA error may be sticky. To exit without a reply has the job run again on the other ranks.
  void ExitIfDeviceIsBroken() {
    // The device may wait for an exchange. A failed step ends the epoch in any case.
    if (stepping_) group_.transport->Abort();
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
    const internal::Task& task = assignment_.task();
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

  // The coordinator counts a job's memory as free a moment before that job's thread frees it.
  absl::Status AllocatePatiently(const std::function<absl::Status()>& allocate) {
    constexpr int kAttempts = 40;
    for (int attempt = 1;; ++attempt) {
      absl::Status status = rank_.thread.Run(allocate);
      if (!absl::IsResourceExhausted(status) || attempt == kAttempts) return status;
      absl::SleepFor(absl::Milliseconds(25));
    }
  }

  // Issues a ticket. There is then a transfer, unless the client chooses the coordinator's route.
  absl::Status AwaitClient() {
    const internal::ClientTransfer& terms = assignment_.task().attend().transfer();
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
    if (task_->wants_input()) {
      RETURN_IF_ERROR(AllocatePatiently([&] { return task_->Reserve(); }));
    }
    if (transfer_) RETURN_IF_ERROR(transfer_->Fill(task_->inputs()));
    for (TaskCommand command; !transfer_ && task_->wants_input();) {
      RETURN_IF_ERROR(Expect(TaskCommand::kInput, command));
      RETURN_IF_ERROR(rank_.thread.Run([&] { return task_->Accept(command.input()); }));
    }
    RETURN_IF_ERROR(AllocatePatiently([&] { return task_->Prepare(); }));
    TaskReply reply;
    reply.mutable_ready()->set_slices(task_->slices());
    return Send(reply);
  }

  absl::Status Compute() {
    for (int done = 0; done < task_->slices();) {
      TaskCommand command;
      RETURN_IF_ERROR(Expect(TaskCommand::kStep, command));
      const int slices = command.step().slices();
      TaskReply reply;
      stepping_ = true;
      RETURN_IF_ERROR(
          rank_.thread.Run([&] { return task_->Step(slices, *reply.mutable_computed()); }));
      stepping_ = false;
      RETURN_IF_ERROR(Send(reply));
      done += slices;
    }
    return absl::OkStatus();
  }

  Rank& rank_;
  TaskStream& stream_;
  TaskCommand assignment_;
  internal::Group group_;
  std::unique_ptr<Task> task_;
  std::optional<ClientTransfer> transfer_;
  bool stepping_ = false;
};

}  // namespace

void RunTask(const std::string& id, Rank& rank, internal::Transport& transport,
             std::span<const int> members, TaskStream& stream) {
  {
    TaskRunner runner(rank, stream);
    const absl::Status status = runner.Run(transport, members);
    if (!status.ok() && !absl::IsCancelled(status)) {
      daemon::Log("job ", id, ": failed: ", status.ToString());
      if (absl::IsInternal(status)) runner.ExitIfDeviceIsBroken();
      TaskReply reply;
      *reply.mutable_failure() = daemon::ToProto(status);
      stream.Write(reply);
    }
  }
  stream.Finish();
}

}  // namespace ringattn::worker
