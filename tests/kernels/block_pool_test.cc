#include "kernels/cpu/block_pool.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <random>
#include <vector>

namespace ringattn::kernels::cpu {
namespace {

constexpr size_t kMiB = size_t{1} << 20;

TEST(BlockPool, UsesTheFreedBlockThatIsNearestInSize) {
  BlockPool pool(16 * kMiB);
  void* small = pool.Allocate(kMiB);
  void* large = pool.Allocate(4 * kMiB);
  pool.Free(small);
  pool.Free(large);
  EXPECT_EQ(pool.Allocate(3 * kMiB), large);
  EXPECT_EQ(pool.Allocate(kMiB), small);
  EXPECT_EQ(pool.spare_bytes(), 0);
  pool.Free(small);
  pool.Free(large);
}

TEST(BlockPool, KeepsNoMoreThanItsLimit) {
  BlockPool pool(5 * kMiB);
  const std::vector blocks = {pool.Allocate(2 * kMiB), pool.Allocate(2 * kMiB),
                              pool.Allocate(2 * kMiB), pool.Allocate(6 * kMiB)};
  for (void* block : blocks) pool.Free(block);
  EXPECT_EQ(pool.spare_bytes() / kMiB, 4);
}

TEST(BlockPool, RefusesWhatNoHostHasAndGoesOn) {
  BlockPool pool(16 * kMiB);
  for (int round = 0; round < 2; ++round) {  // Without a spare block, and with one.
    EXPECT_EQ(pool.Allocate(size_t{1} << 62), nullptr);
    void* block = pool.Allocate(kMiB);
    ASSERT_NE(block, nullptr);
    pool.Free(block);
  }
}

TEST(BlockPool, BlocksOfAnySizeAreAlignedAndKeepTheirBytes) {
  BlockPool pool(2 * kMiB);
  std::mt19937 random(1);
  std::vector<std::span<uint8_t>> blocks(8);
  for (int round = 0; round < 500; ++round) {
    const auto index = static_cast<uint8_t>(random() % blocks.size());
    std::span<uint8_t>& block = blocks[index];
    ASSERT_EQ(std::ranges::count(block, index), std::ssize(block));
    pool.Free(block.data());
    const size_t bytes = 1 + random() % kMiB;
    block = {static_cast<uint8_t*>(pool.Allocate(bytes)), bytes};
    ASSERT_EQ(reinterpret_cast<uintptr_t>(block.data()) % BlockPool::kAlignment, 0);
    std::ranges::fill(block, index);
  }
  for (const std::span<uint8_t> block : blocks) pool.Free(block.data());
}

}  // namespace
}  // namespace ringattn::kernels::cpu
