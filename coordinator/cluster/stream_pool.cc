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

void StreamPool::Serve(TaskStream& stream) {
  internal::TaskReply reply;
  if (!stream.Read(reply)) return;
  std::shared_ptr<Entry> entry;
  bool open = false;
  {
    const absl::MutexLock lock(&mutex_);
    const auto found = entries_.find(reply.stream());
    if (found == entries_.end()) return;
    entry = found->second;
    if (entry->stream != nullptr || entry->task.channel == nullptr) return;
    entry->stream = &stream;
    open = entry->task.channel->Attach(entry->task.index, stream) || MakeIdle(*entry);
  }
  while (open) {
    if (!stream.Read(reply)) {
      *reply.mutable_failure() = daemon::ToProto(absl::UnavailableError("its connection was lost"));
    }
    open = Relay(*entry, std::exchange(reply, {}));
  }
  const absl::MutexLock lock(&mutex_);
  entry->stream = nullptr;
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
