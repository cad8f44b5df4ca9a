#include "coordinator/cluster/task_channel.h"

#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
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
absl::Status TaskChannel::Await(int index, absl::Time deadline, Ready ready) {
  if (!AwaitUntil(mutex_, deadline, [&] { return !status_.ok() || ready(); })) {
    FailLocked(
        absl::UnavailableError(absl::StrCat("rank ", ranks_[index], " did not answer in time")));
  }
  return status_;
}

absl::Status TaskChannel::Send(int index, const internal::TaskCommand& command,
                               absl::Time deadline) {
  const absl::MutexLock lock(&mutex_);
  End& end = ends_[index];
  RETURN_IF_ERROR(Await(index, deadline, [&] { return end.stream != nullptr; }));
  end.writing = true;
  TaskStream& stream = *end.stream;
  mutex_.Unlock();
  const bool written = stream.Write(command);
  mutex_.Lock();
  end.writing = false;
  // The stream's reader finds out why.
  return written ? status_ : Await(index, deadline, [] { return false; });
}

absl::StatusOr<internal::TaskReply> TaskChannel::Receive(int index, absl::Time deadline) {
  const absl::MutexLock lock(&mutex_);
  std::deque<internal::TaskReply>& replies = ends_[index].replies;
  RETURN_IF_ERROR(Await(index, deadline, [&] { return !replies.empty(); }));
  internal::TaskReply reply = std::move(replies.front());
  replies.pop_front();
  return reply;
}

bool TaskChannel::AwaitReply(int index, absl::Time until) {
  const absl::MutexLock lock(&mutex_);
  return AwaitUntil(mutex_, until, [&] { return !status_.ok() || !ends_[index].replies.empty(); });
}

void TaskChannel::SpinForReply(int index, absl::Time until) const {
  for (bool replied = false; !replied && absl::Now() < until; std::this_thread::yield()) {
    const absl::MutexLock lock(&mutex_);
    replied = !ends_[index].replies.empty();
  }
}

void TaskChannel::Fail(const absl::Status& status) {
  const absl::MutexLock lock(&mutex_);
  FailLocked(status);
}

void TaskChannel::FailLocked(const absl::Status& status) {
  if (!status_.ok()) return;
  status_ = status;
  for (const End& end : ends_) {
    if (end.stream != nullptr) end.stream->Cancel();
  }
}

absl::Status TaskChannel::status() const {
  const absl::MutexLock lock(&mutex_);
  return status_;
}

bool TaskChannel::Attach(int index, TaskStream& stream) {
  const absl::MutexLock lock(&mutex_);
  if (status_.ok()) ends_[index].stream = &stream;
  return status_.ok();
}

bool TaskChannel::Deliver(int index, internal::TaskReply reply) {
  const absl::MutexLock lock(&mutex_);
  End& end = ends_[index];
  if (reply.has_failure()) FailLocked(FromRank(ranks_[index], daemon::FromProto(reply.failure())));
  const bool done = reply.done();
  if (Await(index, absl::InfiniteFuture(), [&] { return end.replies.size() < kReadAhead; }).ok()) {
    end.replies.push_back(std::move(reply));
  }
  if (done || !status_.ok()) {
    AwaitUntil(mutex_, absl::InfiniteFuture(), [&] { return !end.writing; });
    end.stream = nullptr;
  }
  return status_.ok();
}

}  // namespace ringattn::coordinator
