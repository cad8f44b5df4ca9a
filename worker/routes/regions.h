// The host memory through which a rank's tensors pass: its clients' regions, and its own buffers.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "kernels/device.h"
#include "link/sockets.h"
#include "worker/device_thread.h"

namespace ringattn::worker {

class Regions;

// A mapping. The device's thread must not be the one that destroys it.
class Region {
 public:
  Region(Regions& owner, std::span<std::byte> bytes) : owner_(owner), bytes_(bytes) {}
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  std::span<std::byte> bytes() const { return bytes_; }

  // For a GPU's device thread. A region that cannot be pinned still works, but slowly.
  void PinOnce();

 private:
  friend class Regions;

  Regions& owner_;
  const std::span<std::byte> bytes_;
  std::atomic<bool> sparse_ = false;
  bool refused_ = false;
  bool pinned_ = false;
};

// For any thread but the device's.
class Regions {
 public:
  Regions(kernels::Device& device, DeviceThread& thread);

  // Maps a client's `memory`, or finds it already mapped. It is kept until every writer of the pipe
  // `lifeline` has closed that or died, or until it has long been unused.
  absl::StatusOr<std::shared_ptr<Region>> Register(const std::string& key,
                                                   const link::Descriptor& memory,
                                                   link::Descriptor lifeline);

  // A few MiB of the rank's own, which come back to be used again.
  absl::StatusOr<std::shared_ptr<Region>> BorrowBuffer();

 private:
  friend class Region;

  struct Registered {
    std::shared_ptr<Region> region;
    link::Descriptor lifeline;
    absl::Time last_used;
  };
  // The client's secret key, and the file's inode and size. Inode numbers alone can be reused.
  using Identity = std::tuple<std::string, uint64_t, int64_t>;

  std::vector<std::shared_ptr<Region>> TakeUnwanted();

  kernels::Device& device_;
  DeviceThread& thread_;
  std::atomic<int64_t> pinnable_bytes_;

  absl::Mutex mutex_;
  std::map<Identity, Registered> registered_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Region>> buffers_ ABSL_GUARDED_BY(mutex_);
  std::jthread reaper_;
};

}  // namespace ringattn::worker
