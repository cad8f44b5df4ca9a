#include "worker/task_streams.h"

#include <algorithm>

#include "worker/watchdog.h"

namespace ringattn::worker {

TaskStreams::~TaskStreams() {
  const AbortWatchdog watchdog(rank_.options.abort_timeout);
  CancelAll();
  streams_.clear();
}

void TaskStreams::Open(const std::string& name) {
  const absl::MutexLock lock(&mutex_);
  streams_.remove_if([](const Stream& stream) { return stream.finished; });
  Stream& own = streams_.emplace_back();
  own.thread = std::jthread([this, name, &own] { Serve(name, own); });
}

void TaskStreams::Serve(const std::string& name, Stream& own) {
  {
    const std::unique_ptr<TaskStream> stream = link_.OpenStream(own.cancel.get_token());
    internal::TaskReply first;
    first.set_stream(name);
    stream->Write(first);
    for (internal::TaskCommand command;
         stream->Read(command) && Run(command.task(), own, *stream);) {
    }
    stream->Finish();
  }
  internal::WorkerMessage closed;
  closed.set_closed_stream(name);
  link_.Send(closed);
  const absl::MutexLock lock(&mutex_);
  own.finished = true;
}

bool TaskStreams::Run(const internal::Task& task, Stream& own, TaskStream& stream) {
  const absl::MutexLock lock(&mutex_);
  Ring* const ring = ring_ != nullptr && ring_->epoch == task.epoch() ? ring_ : nullptr;
  if (own.cancel.stop_requested() || (ring == nullptr && !task.epoch().empty())) return false;
  own.job = task.job();
  own.stop_task = {};
  own.in_ring = ring != nullptr;
  const std::stop_token stop = own.stop_task.get_token();
  mutex_.Unlock();
  const bool intact = RunTask(rank_, task, ring, stream, stop);
  mutex_.Lock();
  own.in_ring = false;
  return intact;
}

void TaskStreams::Stop(const std::string& job) {
  const absl::MutexLock lock(&mutex_);
  for (Stream& stream : streams_) {
    if (stream.job == job) stream.stop_task.request_stop();
  }
}

void TaskStreams::CancelAll() {
  const absl::MutexLock lock(&mutex_);
  for (Stream& stream : streams_) stream.Cancel();
}

void TaskStreams::LendRing(Ring& ring) {
  const absl::MutexLock lock(&mutex_);
  ring_ = &ring;
}

void TaskStreams::RecallRing() {
  const absl::MutexLock lock(&mutex_);
  ring_ = nullptr;
  for (Stream& stream : streams_) {
    if (stream.in_ring) stream.Cancel();
  }
  mutex_.Await(absl::Condition(this, &TaskStreams::RingIsFree));
}

bool TaskStreams::RingIsFree() const { return std::ranges::none_of(streams_, &Stream::in_ring); }

}  // namespace ringattn::worker
