#include "coordinator/server/memory_guard.h"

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

MemoryGuard::Entry::Entry(MemoryGuard& guard, std::function<void(const absl::Status&)> cancel)
    : guard_(guard), cancel_(std::move(cancel)) {
  const absl::MutexLock lock(&guard_.mutex_);
  place_ = guard_.entries_.insert(guard_.entries_.begin(), this);
}

MemoryGuard::Entry::~Entry() {
  const absl::MutexLock lock(&guard_.mutex_);
  guard_.entries_.erase(place_);
  if (!status_.ok()) --guard_.leaving_;
}

void MemoryGuard::Entry::BeginRead(absl::Time now) {
  const absl::MutexLock lock(&guard_.mutex_);
  reading_since_ = now;
}

void MemoryGuard::Entry::EndRead() { BeginRead(absl::InfiniteFuture()); }

void MemoryGuard::Entry::EndInput() {
  const absl::MutexLock lock(&guard_.mutex_);
  has_input_ = true;
}

absl::Status MemoryGuard::Entry::status() const {
  const absl::MutexLock lock(&guard_.mutex_);
  return status_;
}

void MemoryGuard::Tick(absl::Time now) {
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
    const bool slow = now - entry->reading_since_ > kSlowRead;
    groups[slow ? 0 : entry->has_input_ ? 2 : 1].push_back(entry);
  }
  const auto likeliest = std::ranges::find_if_not(groups, &std::vector<Entry*>::empty);
  if (likeliest == groups.end()) return;
  likeliest->resize((likeliest->size() + 1) / 2);

  const absl::Status cause = absl::ResourceExhaustedError(
      absl::StrCat("the coordinator takes ", bytes, " bytes, but --max-memory is ", limit_));
  daemon::Log("ending ", likeliest->size(), " calls: ", cause.message());
  bytes_when_ended_ = bytes;
  for (Entry* entry : *likeliest) {
    ++leaving_;
    entry->status_ = cause;
    entry->cancel_(cause);
  }
}

}  // namespace ringattn::coordinator
