#include "worker/routes/regions.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>

#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "daemon/log.h"
#include "kernels/host_memory.h"

namespace ringattn::worker {
namespace {

constexpr int64_t kBufferBytes = int64_t{4} << 20;
constexpr size_t kKeptBuffers = 8;
// Beyond the first number the least recently used regions are let go, and at the second new ones
// are refused.
constexpr size_t kKeptRegions = 64;
constexpr size_t kMaxRegions = 256;
// Pinning allocates every page that nobody has written yet, at the rank's expense.
constexpr int64_t kMaxUnwrittenBytes = int64_t{2} << 30;
constexpr absl::Duration kIdleLimit = absl::Minutes(10);
constexpr absl::Duration kReapPeriod = absl::Milliseconds(200);

// The sender could itself read and write all of such a file, and no access to it can fault.
absl::StatusOr<struct stat> CheckMemory(const link::Descriptor& memory) {
  const int seals = fcntl(memory.get(), F_GET_SEALS);
  struct stat file = {};
  struct statfs system = {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(memory.get(), &file) != 0) {
    return absl::InvalidArgumentError("its region is not a memfd that is sealed against shrinking");
  }
  if ((fcntl(memory.get(), F_GETFL) & O_ACCMODE) != O_RDWR) {
    return absl::InvalidArgumentError("its region is not open for both reading and writing");
  }
  if (fstatfs(memory.get(), &system) == 0 && system.f_type == HUGETLBFS_MAGIC) {
    return absl::InvalidArgumentError("its region is in hugetlbfs, whose pages can run out");
  }
  return file;
}

absl::StatusOr<std::span<std::byte>> Map(int64_t bytes, int flags, int descriptor) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (data == MAP_FAILED) return link::SystemError(absl::StrCat("cannot map ", bytes, " bytes"));
  return std::span(static_cast<std::byte*>(data), bytes);
}

bool HasHungUp(const link::Descriptor& pipe) {
  pollfd state = {.fd = pipe.get(), .events = POLLIN, .revents = 0};
  return poll(&state, 1, 0) > 0;
}

}  // namespace

Region::~Region() {
  if (pinned_) {
    owner_.thread_
        .Run([this] {
          kernels::UnpinHostMemory(owner_.device_, bytes_.data());
          return absl::OkStatus();
        })
        .IgnoreError();
    owner_.pinnable_bytes_ += std::ssize(bytes_);
  }
  munmap(bytes_.data(), bytes_.size());
}

void Region::PinOnce() {
  const int64_t bytes = std::ssize(bytes_);
  if (pinned_ || refused_ || sparse_ || bytes > owner_.pinnable_bytes_) return;
  const absl::Status status = kernels::PinHostMemory(owner_.device_, bytes_.data(), bytes);
  pinned_ = status.ok();
  refused_ = !status.ok();
  if (pinned_) owner_.pinnable_bytes_ -= bytes;
  if (refused_) daemon::Log("warning: cannot pin ", bytes, " bytes: ", status.message());
}

Regions::Regions(kernels::Device& device, DeviceThread& thread)
    : device_(device),
      thread_(thread),
      pinnable_bytes_(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 2),
      reaper_([this](const std::stop_token& stop) {
        // Unpinning waits for the device, so the regions are destroyed here, and outside the lock.
        for (; !stop.stop_requested(); absl::SleepFor(kReapPeriod)) TakeUnwanted();
      }) {}

absl::StatusOr<std::shared_ptr<Region>> Regions::Register(const std::string& key,
                                                          const link::Descriptor& memory,
                                                          link::Descriptor lifeline) {
  ASSIGN_OR_RETURN(const struct stat file, CheckMemory(memory));
  if (struct stat pipe = {}; fstat(lifeline.get(), &pipe) != 0 || !S_ISFIFO(pipe.st_mode)) {
    return absl::InvalidArgumentError("its region's second descriptor is not a pipe");
  }
  const Identity identity = {key, file.st_ino, file.st_size};
  const absl::MutexLock lock(&mutex_);
  if (!registered_.contains(identity)) {
    if (registered_.size() >= kMaxRegions) {
      return absl::ResourceExhaustedError("the rank has too many regions");
    }
    ASSIGN_OR_RETURN(const auto bytes, Map(file.st_size, MAP_SHARED, memory.get()));
    registered_[identity] = {std::make_shared<Region>(*this, bytes), std::move(lifeline), {}};
  }
  Registered& entry = registered_.at(identity);
  entry.last_used = absl::Now();
  entry.region->sparse_ = file.st_size - file.st_blocks * S_BLKSIZE > kMaxUnwrittenBytes;
  return entry.region;
}

std::vector<std::shared_ptr<Region>> Regions::TakeUnwanted() {
  std::vector<std::shared_ptr<Region>> unwanted;
  const absl::MutexLock lock(&mutex_);
  std::vector<absl::Time> uses;
  for (const auto& [identity, entry] : registered_) uses.push_back(entry.last_used);
  std::ranges::sort(uses, std::greater());
  absl::Time oldest = absl::Now() - kIdleLimit;
  if (uses.size() > kKeptRegions) oldest = std::max(oldest, uses[kKeptRegions - 1]);
  std::erase_if(registered_, [&](const auto& item) {
    const Registered& entry = item.second;
    if (entry.last_used >= oldest && !HasHungUp(entry.lifeline)) return false;
    unwanted.push_back(entry.region);
    return true;
  });
  return unwanted;
}

absl::StatusOr<std::shared_ptr<Region>> Regions::BorrowBuffer() {
  std::shared_ptr<Region> buffer;
  if (const absl::MutexLock lock(&mutex_); !buffers_.empty()) {
    buffer = std::move(buffers_.back());
    buffers_.pop_back();
  }
  if (buffer == nullptr) {
    ASSIGN_OR_RETURN(const auto bytes, Map(kBufferBytes, MAP_PRIVATE | MAP_ANONYMOUS, -1));
    buffer = std::make_shared<Region>(*this, bytes);
  }
  return std::shared_ptr<Region>(buffer.get(), [this, buffer](Region*) {
    const absl::MutexLock lock(&mutex_);
    if (buffers_.size() < kKeptBuffers) buffers_.push_back(buffer);
  });
}

}  // namespace ringattn::worker
