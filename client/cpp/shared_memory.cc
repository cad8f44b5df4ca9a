#include "client/cpp/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <map>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "ringattn/client.h"

namespace ringattn::client {
namespace {

constexpr size_t kKeptRegions = 4;

struct LiveRegions {
  absl::Mutex mutex;
  std::map<const std::byte*, std::weak_ptr<Region>, std::greater<>> by_address;
};

LiveRegions& Live() {
  static auto* const live = new LiveRegions;  // Regions may outlive main.
  return *live;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Region>> Region::Create(size_t size) {
  size = std::max<size_t>(size, 1);
  const std::string failure = absl::StrCat("cannot make ", size, " bytes of shared memory");
  auto region = std::make_shared<Region>();
  ASSIGN_OR_RETURN(region->key, link::RandomKey());
  region->memory = link::Descriptor(memfd_create("ringattn", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const int memory = region->memory.get();
  int ends[2] = {};
  if (memory < 0 || ftruncate(memory, static_cast<off_t>(size)) != 0 ||
      fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0 || pipe2(ends, O_CLOEXEC) != 0) {
    return link::SystemError(failure);
  }
  region->lifeline = link::Descriptor(ends[0]);
  region->lifeline_writer = link::Descriptor(ends[1]);
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
  if (data == MAP_FAILED) return link::SystemError(failure);
  region->bytes = {static_cast<std::byte*>(data), size};
  const absl::MutexLock lock(&Live().mutex);
  Live().by_address[region->bytes.data()] = region;
  return region;
}

Region::~Region() {
  if (bytes.empty()) return;
  {
    const absl::MutexLock lock(&Live().mutex);
    Live().by_address.erase(bytes.data());
  }
  munmap(bytes.data(), bytes.size());
}

std::shared_ptr<Region> Region::Containing(std::span<const std::byte> bytes) {
  std::shared_ptr<Region> region;
  {
    const absl::MutexLock lock(&Live().mutex);
    const auto below = Live().by_address.lower_bound(bytes.data());
    if (below != Live().by_address.end()) region = below->second.lock();
  }
  if (region == nullptr) return nullptr;
  const std::byte* end = region->bytes.data() + region->bytes.size();
  return std::less_equal<>()(bytes.data() + bytes.size(), end) ? region : nullptr;
}

absl::StatusOr<std::shared_ptr<Region>> RegionPool::Take(size_t size) {
  {
    const absl::MutexLock lock(&mutex_);
    std::erase_if(idle_, [&](const auto& region) { return region->bytes.size() < size; });
    if (!idle_.empty()) {
      std::shared_ptr<Region> region = std::move(idle_.back());
      idle_.pop_back();
      return region;
    }
  }
  return Region::Create(size + std::bit_floor(size) / 8);  // It also suits a slightly larger call.
}

void RegionPool::Give(std::shared_ptr<Region> region) {
  const absl::MutexLock lock(&mutex_);
  if (idle_.size() < kKeptRegions) idle_.push_back(std::move(region));
}

absl::StatusOr<Buffer> AllocateShared(size_t bytes) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Region> region, Region::Create(bytes));
  return Buffer(region->bytes.first(bytes), region);
}

}  // namespace ringattn::client
