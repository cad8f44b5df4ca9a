#include "coordinator/server/call_guard.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <vector>

#include "absl/strings/str_cat.h"
#include "daemon/log.h"

namespace ringattn::coordinator {
namespace {

constexpr absl::Duration kSlowRead = absl::Seconds(1);

}  // namespace

int64_t ResidentBytes() {
  int64_t pages = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> pages >> resident;
  return resident * sysconf(_SC_PAGE_SIZE);
}

CallGuard::Entry::Entry(CallGuard& guard, std::function<void(const absl::Status&)> cancel,
                        std::shared_ptr<Requester> requester)
    : guard_(guard), cancel_(std::move(cancel)), requester_(std::move(requester)) {
  const absl::MutexLock lock(&guard_.mutex_);
  place_ = guard_.entries_.insert(guard_.entries_.begin(), this);
}

CallGuard::Entry::~Entry() {
  const absl::MutexLock lock(&guard_.mutex_);
  guard_.entries_.erase(place_);
  if (!status_.ok()) --guard_.leaving_;
}

void CallGuard::Entry::BeginWait(absl::Time now, bool reading) {
  requester_->BeginWait(now);
  const absl::MutexLock lock(&guard_.mutex_);
  waiting_since_ = now;
  reading_ = reading;
}

void CallGuard::Entry::EndWait() {
  requester_->EndWait();
  const absl::MutexLock lock(&guard_.mutex_);
  waiting_since_ = absl::InfiniteFuture();
  reading_ = false;
}

void CallGuard::Entry::EndInput() {
  const absl::MutexLock lock(&guard_.mutex_);
  has_input_ = true;
}

absl::Status CallGuard::Entry::status() const {
  const absl::MutexLock lock(&guard_.mutex_);
  return status_;
}

void CallGuard::End(Entry& entry, const absl::Status& cause) {
  ++leaving_;
  entry.status_ = cause;
  entry.cancel_(cause);
}

void CallGuard::Tick(absl::Time now) {
  {
    const absl::MutexLock lock(&mutex_);
    for (Entry* entry : entries_) {
      absl::Status cause = entry->requester_->eviction();
      if (now - entry->waiting_since_ >= idle_limit_) {
        cause = absl::CancelledError("the client was idle past --client-timeout");
      }
      if (entry->status_.ok() && !cause.ok()) End(*entry, cause);
    }
  }
  if (measure_() <= limit_) return;
  release_();
  const int64_t bytes = measure_();
  if (bytes <= limit_) return;

  const absl::MutexLock lock(&mutex_);
  // The last ones may have been enough, unless memory goes on growing.
  if (leaving_ > 0 && bytes < bytes_when_ended_ + limit_ / 16) return;
  std::array<std::vector<Entry*>, 3> groups;
  for (Entry* entry : entries_) {
    if (!entry->status_.ok()) continue;
    const bool slow = entry->reading_ && now - entry->waiting_since_ > kSlowRead;
    groups[slow ? 0 : entry->has_input_ ? 2 : 1].push_back(entry);
  }
  const auto likeliest = std::ranges::find_if_not(groups, &std::vector<Entry*>::empty);
  if (likeliest == groups.end()) return;
  likeliest->resize((likeliest->size() + 1) / 2);

  const absl::Status cause = absl::ResourceExhaustedError(
      absl::StrCat("the coordinator takes ", bytes, " bytes, but --max-memory is ", limit_));
  daemon::Log("ending ", likeliest->size(), " calls: ", cause.message());
  bytes_when_ended_ = bytes;
  for (Entry* entry : *likeliest) End(*entry, cause);
}

}  // namespace ringattn::coordinator
