#include "coordinator/cluster/task_streams.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "daemon/wire.h"

namespace ringattn::coordinator {
namespace {

// Beyond this many replies, gRPC's flow control holds the worker back.
constexpr size_t kReadAhead = 2;

template <typename Predicate>
bool AwaitUntil(absl::Mutex& mutex, absl::Time deadline, Predicate predicate) {
  return mutex.AwaitWithDeadline(absl::Condition(
                                     +[](Predicate* test) { return (*test)(); }, &predicate),
                                 deadline);
}

// Faults of the request go back as they are, and those of the cluster invite another attempt.
absl::Status FromRank(int rank, const absl::Status& status) {
  if (absl::IsInvalidArgument(status)) return status;
  const bool transient = absl::IsAborted(status) || absl::IsCancelled(status) ||
                         absl::IsDeadlineExceeded(status) || absl::IsUnknown(status);
  return {transient ? absl::StatusCode::kUnavailable : status.code(),
          absl::StrCat("rank ", rank, ": ", status.message())};
}

}  // namespace

template <typename Ready>
absl::Status TaskLines::Await(int index, absl::Time deadline, Ready ready) {
  if (!AwaitUntil(mutex_, deadline, [&] { return !status_.ok() || ready(); })) {
    FailLocked(
        absl::UnavailableError(absl::StrCat("rank ", ranks_[index], " did not answer in time")));
  }
  return status_;
}

absl::Status TaskLines::Send(int index, const internal::TaskCommand& command, absl::Time deadline) {
  const absl::MutexLock lock(&mutex_);
  Line& line = lines_[index];
  RETURN_IF_ERROR(Await(index, deadline, [&] { return line.stream != nullptr; }));
  line.writing = true;
  TaskStream& stream = *line.stream;
  mutex_.Unlock();
  const bool written = stream.Write(command);
  mutex_.Lock();
  line.writing = false;
  // The stream's reader finds out why.
  return written ? status_ : Await(index, deadline, [] { return false; });
}

absl::StatusOr<internal::TaskReply> TaskLines::Receive(int index, absl::Time deadline) {
  const absl::MutexLock lock(&mutex_);
  std::deque<internal::TaskReply>& replies = lines_[index].replies;
  RETURN_IF_ERROR(Await(index, deadline, [&] { return !replies.empty(); }));
  internal::TaskReply reply = std::move(replies.front());
  replies.pop_front();
  return reply;
}

void TaskLines::Fail(const absl::Status& status) {
  const absl::MutexLock lock(&mutex_);
  FailLocked(status);
}

void TaskLines::FailLocked(const absl::Status& status) {
  if (!status_.ok()) return;
  status_ = status;
  for (const Line& line : lines_) {
    if (line.stream != nullptr) line.stream->Cancel();
  }
}

absl::Status TaskLines::status() const {
  const absl::MutexLock lock(&mutex_);
  return status_;
}

absl::Status TaskLines::Relay(int index, TaskStream& stream) {
  for (internal::TaskReply reply; stream.Read(reply); reply.Clear()) {
    if (reply.has_failure()) return daemon::FromProto(reply.failure());
    const bool last = reply.has_done();
    const absl::MutexLock lock(&mutex_);
    std::deque<internal::TaskReply>& replies = lines_[index].replies;
    RETURN_IF_ERROR(
        Await(index, absl::InfiniteFuture(), [&] { return replies.size() < kReadAhead; }));
    replies.push_back(std::move(reply));
    if (last) return absl::OkStatus();
  }
  return absl::UnavailableError("its connection was lost");
}

void TaskLines::Serve(int rank, TaskStream& stream) {
  const int index = static_cast<int>(std::ranges::find(ranks_, rank) - ranks_.begin());
  const absl::MutexLock lock(&mutex_);
  if (!status_.ok() || index == std::ssize(ranks_) || lines_[index].attached) return;
  Line& line = lines_[index];
  line.attached = true;
  line.stream = &stream;
  mutex_.Unlock();
  const absl::Status status = Relay(index, stream);
  mutex_.Lock();
  if (!status.ok()) FailLocked(FromRank(rank, status));
  AwaitUntil(mutex_, absl::InfiniteFuture(), [&] { return !line.writing; });
  line.stream = nullptr;
}

void Switchboard::Add(const std::string& task, std::shared_ptr<TaskLines> lines) {
  const absl::MutexLock lock(&mutex_);
  tasks_[task] = std::move(lines);
}

void Switchboard::Remove(const std::string& task) {
  const absl::MutexLock lock(&mutex_);
  tasks_.erase(task);
}

void Switchboard::Serve(TaskStream& stream) {
  internal::TaskReply first;
  if (!stream.Read(first)) return;
  std::shared_ptr<TaskLines> lines;
  {
    const absl::MutexLock lock(&mutex_);
    const auto found = tasks_.find(first.attach().task());
    if (found == tasks_.end()) return;
    lines = found->second;
  }
  lines->Serve(first.attach().rank(), stream);
}

}  // namespace ringattn::coordinator
