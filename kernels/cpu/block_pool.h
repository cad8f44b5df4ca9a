// Host memory for a CPU device's buffers.
//
// In malloc's heap, the large buffers of overlapping jobs leave holes, and a steady load slowly
// takes more. Here each has a mapping of its own. A freed one is resized for the next request,
// which saves faulting its pages in again, so there are never more than were once in use together.
#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <mutex>
#include <span>

namespace ringattn::kernels::cpu {

// Thread-safe. It outlives its blocks.
class BlockPool {
 public:
  static constexpr size_t kAlignment = 256;

  // Freed memory past `most_spare_bytes` goes back to the system.
  explicit BlockPool(size_t most_spare_bytes) : most_spare_bytes_(most_spare_bytes) {}
  BlockPool(const BlockPool&) = delete;
  BlockPool& operator=(const BlockPool&) = delete;
  ~BlockPool();

  // Null if the host has no more.
  void* Allocate(size_t bytes);
  void Free(void* data);

  size_t spare_bytes() const;

 private:
  using Mapping = std::span<std::byte>;

  // The one that is nearest in size, or an empty one.
  Mapping TakeSpare(size_t bytes);

  const size_t most_spare_bytes_;
  mutable std::mutex mutex_;
  std::map<void*, Mapping> used_;
  std::deque<Mapping> spare_;  // Oldest first.
  size_t spare_bytes_ = 0;
};

}  // namespace ringattn::kernels::cpu
