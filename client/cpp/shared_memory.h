// Memory that ranks on this host can map.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "link/sockets.h"

namespace ringattn::client {

// A sealed memfd. It has no name, and ranks let go of it when its pipe closes, so a crash leaves
// nothing behind.
struct Region {
  static absl::StatusOr<std::shared_ptr<Region>> Create(size_t size);
  // The live region that holds all of `bytes`, or null.
  static std::shared_ptr<Region> Containing(std::span<const std::byte> bytes);

  ~Region();

  std::span<std::byte> bytes;
  std::string key;
  link::Descriptor memory;
  link::Descriptor lifeline;
  link::Descriptor lifeline_writer;
};

// Keeps a few regions for later calls, since ranks are slow to pin a new one. For any thread.
class RegionPool {
 public:
  absl::StatusOr<std::shared_ptr<Region>> Take(size_t size);
  // Only once no rank can still write to it: never after a failed call.
  void Give(std::shared_ptr<Region> region);

 private:
  absl::Mutex mutex_;
  std::vector<std::shared_ptr<Region>> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringattn::client
