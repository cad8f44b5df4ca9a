#include "worker/session.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <fstream>
#include <thread>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "daemon/log.h"
#include "daemon/process.h"
#include "ringattn/internal/cluster.grpc.pb.h"
#include "worker/dialer.h"
#include "worker/epoch.h"

namespace ringattn::worker {
namespace {

using Stub = internal::Cluster::Stub;

constexpr absl::Duration kHeartbeatPeriod = absl::Milliseconds(200);
constexpr absl::Duration kRedialDelay = absl::Milliseconds(200);
// A little longer than the coordinator gives running jobs.
constexpr absl::Duration kLeaveTimeout = absl::Seconds(12);

class GrpcTaskStream final : public TaskStream {
 public:
  GrpcTaskStream(Dialer& dialer, const std::stop_token& stop)
      : on_stop_(stop, [this] { context_.TryCancel(); }),
        stream_(Stub(dialer.ForTasks(context_)).RunTasks(&context_)) {}

  bool Read(internal::TaskCommand& command) override { return stream_->Read(&command); }
  bool Write(const internal::TaskReply& reply) override { return stream_->Write(reply); }

  void Finish() override {
    stream_->WritesDone();
    for (internal::TaskCommand unwanted; stream_->Read(&unwanted);) {
    }
    stream_->Finish();
  }

 private:
  grpc::ClientContext context_;
  std::stop_callback<std::function<void()>> on_stop_;
  std::unique_ptr<grpc::ClientReaderWriter<internal::TaskReply, internal::TaskCommand>> stream_;
};

// One Join stream.
class Session final : public CoordinatorLink {
 public:
  Session(Rank& rank, Dialer& dialer, std::atomic<bool>& joined)
      : rank_(rank),
        joined_(joined),
        dialer_(dialer),
        stream_(Stub(dialer.ForJoin(context_)).Join(&context_)) {}

  bool accepted() const { return accepted_; }

  // Returns why it ended, once its tasks have.
  absl::Status Run(internal::Hello& hello) {
    internal::WorkerMessage first;
    *first.mutable_hello() = hello;
    Send(first);
    absl::Notification ended;
    std::jthread heart([&] { Beat(ended); });
    for (internal::CoordinatorMessage message; stream_->Read(&message);) {
      joined_ = accepted_ = true;
      if (message.has_form()) hello.set_rejoining(true);
      Obey(message);
    }
    joined_ = false;
    ended.Notify();
    heart.join();
    epoch_.reset();
    tasks_.reset();
    while (rank_.prefixes.Evict()) continue;  // The next coordinator may never have heard of them.
    const grpc::Status status = stream_->Finish();
    return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  }

  void Send(const internal::WorkerMessage& message) override {
    const absl::MutexLock lock(&write_mutex_);
    stream_->Write(message);  // If it fails, so does the next read.
  }

  std::unique_ptr<TaskStream> OpenStream(const std::stop_token& stop) override {
    return std::make_unique<GrpcTaskStream>(dialer_, stop);
  }

 private:
  void Beat(const absl::Notification& ended) {
    const std::string& ready_file = rank_.options.ready_file;
    while (!ended.WaitForNotificationWithTimeout(kHeartbeatPeriod)) {
      internal::WorkerMessage message;
      message.mutable_heartbeat()->set_memory_used_bytes(rank_.device->allocated_bytes());
      message.mutable_heartbeat()->set_leaving(daemon::StopRequested());
      Send(message);
      if (joined_ && !ready_file.empty()) std::ofstream(ready_file).close();
    }
    if (!ready_file.empty()) std::remove(ready_file.c_str());
  }

  void Obey(const internal::CoordinatorMessage& message) {
    if (message.has_form()) {
      epoch_.reset();
      if (std::ranges::count(message.form().members(), rank_.options.rank) > 0) {
        epoch_ = std::make_unique<Epoch>(rank_, *this, *tasks_, message.form());
      } else {
        daemon::Log("the service goes on without this rank. `ringattn status` says why");
      }
    }
    if (message.has_open()) tasks_->Open(message.open().stream());
    if (message.has_stop_task()) tasks_->Stop(message.stop_task());
    if (epoch_ == nullptr) return;
    if (message.offers().epoch() == epoch_->id()) epoch_->Deliver(message.offers());
  }

  Rank& rank_;
  std::atomic<bool>& joined_;
  bool accepted_ = false;
  Dialer& dialer_;
  grpc::ClientContext context_;
  absl::Mutex write_mutex_;
  const std::unique_ptr<
      grpc::ClientReaderWriter<internal::WorkerMessage, internal::CoordinatorMessage>>
      stream_;
  std::unique_ptr<TaskStreams> tasks_ = std::make_unique<TaskStreams>(rank_, *this);
  std::unique_ptr<Epoch> epoch_;
};

// After a signal, heartbeats ask to leave, and the coordinator ends the stream once jobs allow.
void ExitOnSignal(const std::atomic<bool>& joined) {
  constexpr absl::Duration kPoll = absl::Milliseconds(20);
  while (!daemon::StopRequested()) absl::SleepFor(kPoll);
  const absl::Time deadline = absl::Now() + kLeaveTimeout;
  while (joined && absl::Now() < deadline) absl::SleepFor(kPoll);
  daemon::Exit(absl::OkStatus());
}

}  // namespace

void Serve(Rank& rank) {
  const Options& options = rank.options;
  std::atomic<bool> joined = false;
  const std::jthread stopper([&] { ExitOnSignal(joined); });
  daemon::DeferStop();

  internal::Hello hello = rank.Introduce();
  Dialer dialer(options);
  for (absl::Time last_contact = absl::Now();; absl::SleepFor(kRedialDelay)) {
    Session session(rank, dialer, joined);
    const absl::Status status = session.Run(hello);
    if (daemon::StopRequested()) daemon::Exit(absl::OkStatus());
    const std::string peer = "the coordinator at " + options.coordinator;
    // A token that was right before may be on its way to being replaced, here or there.
    const bool wrong_token = absl::IsUnauthenticated(status) && !hello.rejoining();
    if (absl::IsInvalidArgument(status) || absl::IsFailedPrecondition(status) || wrong_token ||
        absl::IsUnimplemented(status)) {
      daemon::Exit({status.code(), absl::StrCat(peer, " refused this worker: ", status.message())});
    }
    if (session.accepted()) {
      daemon::Log("lost ", peer, ", and dialling again");
      last_contact = absl::Now();
    } else if (absl::Now() - last_contact > options.coordinator_timeout) {
      daemon::Exit(absl::UnavailableError(absl::StrCat(
          "could not join ", peer, " within --coordinator-timeout: ", status.message())));
    }
  }
}

}  // namespace ringattn::worker
