#include "kernels/cpu/block_pool.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

namespace ringattn::kernels::cpu {
namespace {

constexpr size_t kLeastMappedBytes = size_t{128} << 10;

void Unmap(std::span<std::byte> mapping) {
  if (mapping.empty()) return;
  ASAN_UNPOISON_MEMORY_REGION(mapping.data(), mapping.size());
  munmap(mapping.data(), mapping.size());
}

}  // namespace

BlockPool::~BlockPool() { std::ranges::for_each(spare_, Unmap); }

void* BlockPool::Allocate(size_t bytes) {
  const size_t aligned = (bytes + kAlignment - 1) / kAlignment * kAlignment;
  if (bytes < kLeastMappedBytes) return std::aligned_alloc(kAlignment, aligned);

  const size_t size = aligned + kAlignment;  // AddressSanitizer watches the rest.
  const std::lock_guard lock(mutex_);
  const Mapping spare = TakeSpare(size);
  ASAN_UNPOISON_MEMORY_REGION(spare.data(), spare.size());
  void* data = spare.empty()
                   ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                   : mremap(spare.data(), spare.size(), size, MREMAP_MAYMOVE);
  if (data == MAP_FAILED) {
    Unmap(spare);
    return nullptr;
  }
  const Mapping mapping(static_cast<std::byte*>(data), size);
  ASAN_POISON_MEMORY_REGION(mapping.data() + aligned, kAlignment);
  used_.emplace(data, mapping);
  return data;
}

void BlockPool::Free(void* data) {
  const std::lock_guard lock(mutex_);
  const auto used = used_.extract(data);
  if (used.empty()) return std::free(data);
  const Mapping mapping = used.mapped();
  if (mapping.size() > most_spare_bytes_) return Unmap(mapping);

  ASAN_POISON_MEMORY_REGION(mapping.data(), mapping.size());
  spare_.push_back(mapping);
  for (spare_bytes_ += mapping.size(); spare_bytes_ > most_spare_bytes_; spare_.pop_front()) {
    spare_bytes_ -= spare_.front().size();
    Unmap(spare_.front());
  }
}

size_t BlockPool::spare_bytes() const {
  const std::lock_guard lock(mutex_);
  return spare_bytes_;
}

BlockPool::Mapping BlockPool::TakeSpare(size_t bytes) {
  if (spare_.empty()) return {};
  const auto nearest = std::ranges::min_element(spare_, {}, [bytes](Mapping spare) {
    return std::max(spare.size(), bytes) - std::min(spare.size(), bytes);
  });
  const Mapping mapping = *nearest;
  spare_.erase(nearest);
  spare_bytes_ -= mapping.size();
  return mapping;
}

}  // namespace ringattn::kernels::cpu
