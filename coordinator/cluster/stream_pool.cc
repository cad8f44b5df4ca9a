#include "coordinator/cluster/stream_pool.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/wire.h"

namespace ringattn::coordinator {
namespace {

// Of one rank. It is more than the batches and jobs that line up there.
constexpr size_t kMostIdleStreams = 8;

}  // namespace

void StreamPool::Connect(const std::shared_ptr<const Epoch>& epoch,
                         const std::shared_ptr<TaskChannel>& channel, const Lease& memory) {
  std::map<int, std::string> to_open;
  {
    const absl::MutexLock lock(&mutex_);
    if (std::exchange(epoch_, epoch) != epoch) DropDepartedLocked();
    for (int index = 0; index < std::ssize(channel->ranks()); ++index) {
      const int rank = channel->ranks()[index];
      const std::stop_token departure = epoch->DepartureOf(rank);
      if (departure.stop_requested()) continue;
      std::vector<Entry*>& idle = idle_[rank];
      if (idle.empty()) {
        const std::string& name = to_open[rank] = absl::StrCat(epoch->id, "/", ++opened_);
        entries_[name] =
            std::make_shared<Entry>(Entry{rank, departure, nullptr, {channel, index, memory}});
      } else if (channel->Attach(index, *idle.back()->stream)) {
        idle.back()->task = {channel, index, memory};
        idle.pop_back();
      }
    }
  }
  for (const auto& [rank, name] : to_open) open_(rank, name);
}

StreamPool::ReplyTaker StreamPool::Serve(TaskStream& stream) {
  return [this, &stream,
          entry = std::shared_ptr<Entry>()](std::optional<internal::TaskReply> reply) mutable {
    if (!reply) {
      *reply.emplace().mutable_failure() =
          daemon::ToProto(absl::UnavailableError("its connection was lost"));
    }
    if (entry != nullptr ? Relay(*entry, *std::move(reply))
                         : Adopt(stream, reply->stream(), entry)) {
      return true;
    }
    const std::shared_ptr<Entry> ended = std::move(entry);  // It may hold a task's memory.
    const absl::MutexLock lock(&mutex_);
    if (ended != nullptr) ended->stream = nullptr;
    return false;
  };
}

bool StreamPool::Adopt(TaskStream& stream, const std::string& name, std::shared_ptr<Entry>& entry) {
  const absl::MutexLock lock(&mutex_);
  const auto found = entries_.find(name);
  if (found == entries_.end()) return false;
  if (found->second->stream != nullptr || found->second->task.channel == nullptr) return false;
  entry = found->second;
  entry->stream = &stream;
  return entry->task.channel->Attach(entry->task.index, stream) || MakeIdle(*entry);
}

bool StreamPool::Relay(Entry& entry, internal::TaskReply reply) {
  const absl::MutexLock lock(&mutex_);
  const Assignment task = entry.task;
  if (task.channel == nullptr) {  // An idle stream says nothing, unless it is lost.
    Cancel(entry);
    return false;
  }
  const bool done = reply.done();
  mutex_.Unlock();  // Delivering waits for the job to read.
  const bool intact = task.channel->Deliver(task.index, std::move(reply));
  mutex_.Lock();
  return intact && (!done || MakeIdle(entry));
}

bool StreamPool::MakeIdle(Entry& entry) {
  entry.task = {};
  std::vector<Entry*>& idle = idle_[entry.rank];
  if (entry.stream == nullptr || idle.size() == kMostIdleStreams) return false;
  idle.push_back(&entry);
  return true;
}

void StreamPool::Cancel(Entry& entry) {
  std::erase(idle_[entry.rank], &entry);
  if (entry.stream != nullptr) std::exchange(entry.stream, nullptr)->Cancel();
}

void StreamPool::DropDeparted() {
  const absl::MutexLock lock(&mutex_);
  DropDepartedLocked();
}

void StreamPool::DropDepartedLocked() {
  std::erase_if(entries_, [this](const auto& named) {
    if (!named.second->departure.stop_requested()) return false;
    Cancel(*named.second);
    return true;
  });
}

void StreamPool::Closed(const std::string& name) {
  const absl::MutexLock lock(&mutex_);
  const auto found = entries_.extract(name);
  if (found.empty()) return;
  Entry& entry = *found.mapped();
  Cancel(entry);
  if (entry.task.channel == nullptr) return;
  entry.task.channel->Fail(
      absl::UnavailableError(absl::StrCat("rank ", entry.rank, ": its connection was lost")));
}

}  // namespace ringattn::coordinator
