#include <algorithm>
#include <filesystem>
#include <set>
#include <thread>

#include <sys/stat.h>

#include "encoder/streaming/host_block.h"
#include "encoder/streaming/weight_split.h"
#include "tests/encoder/streaming_checks.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

using absl::StatusCode;
using encoder::WeightSplit;

TEST(StreamingTest, KeepsTheBitsWithATiedHead) {
  ExpectStreamingKeepsTheBits(DeviceKind::kCpu, {}, "qwen3",
                              R"("intermediate_size": 800, "tie_word_embeddings": true)");
}

TEST(StreamingTest, KeepsTheBitsWithBiasesIn16Bits) {
  ExpectStreamingKeepsTheBits(
      DeviceKind::kCpu, {.dtype = DType::kBF16}, "llama",
      R"("intermediate_size": 801, "attention_bias": true, "mlp_bias": true)");
}

TEST(StreamingTest, KeepsTheBitsOfExperts) {
  ExpectStreamingKeepsTheBits(DeviceKind::kCpu, {}, "mixtral", R"("num_local_experts": 6)");
}

// It has 1,105 bytes, and needs 205 if it streams.
absl::StatusOr<WeightSplit> Split(int64_t budget, int64_t full_job = 50, int64_t host = 5000) {
  return encoder::SplitWeights(
      {.layers = std::vector<int64_t>(10, 100),
       .words = 60,
       .output_table = 40,
       .head_tile = 20,
       .rest = 5},
      {.budget = budget, .used = 10, .least_job = 3, .full_job = full_job, .host = host});
}

// R for each resident layer, and s for each streamed one.
std::string Pattern(const absl::StatusOr<WeightSplit>& split) {
  if (!split.ok()) return split.status().ToString();
  std::string pattern;
  for (const bool streamed : split->streamed) pattern += streamed ? 's' : 'R';
  return pattern;
}

TEST(WeightSplitTest, AllIsResidentIfAFullJobFitsBeside) {
  ASSERT_OK_AND_ASSIGN(const WeightSplit split, Split(1165));
  EXPECT_FALSE(split.streams);
  EXPECT_EQ(Pattern(split), "RRRRRRRRRR");
}

TEST(WeightSplitTest, JobsGetHalfOrAFullJobAndResidentLayersAreSpread) {
  EXPECT_EQ(Pattern(Split(1164)), "RsssRssRss");
  EXPECT_EQ(Pattern(Split(830)), "RssssRssss");
  EXPECT_EQ(Pattern(Split(828)), "Rsssssssss");
  EXPECT_EQ(Pattern(Split(1164, /*full_job=*/800)), "Rsssssssss");
  EXPECT_EQ(Pattern(Split(218)), "ssssssssss");
  EXPECT_EQ(Split(218)->buffer_bytes, 100);
}

TEST(WeightSplitTest, TooLittleMemoryIsRefusedWithTheNumbers) {
  EXPECT_TRUE(FailsWith(Split(217), StatusCode::kFailedPrecondition,
                        "is 217 bytes, but the model needs at least 218: 205 for its 1105 bytes"));
  EXPECT_TRUE(FailsWith(Split(218, 50, /*host=*/1099), StatusCode::kFailedPrecondition,
                        "1100 bytes of weights must stay in host memory, but the host has 1099"));
}

TEST(WeightSplitTest, NothingIsStreamedWhereThatSavesNothing) {
  ASSERT_OK_AND_ASSIGN(const WeightSplit split,
                       encoder::SplitWeights({.layers = {100, 80}, .words = 20},
                                             {.budget = 200, .least_job = 3, .full_job = 50}));
  EXPECT_FALSE(split.streams);
}

TEST(WeightSplitTest, ALargeVocabularyAloneGoesToTheHost) {
  ASSERT_OK_AND_ASSIGN(const WeightSplit split,
                       encoder::SplitWeights({.layers = {10, 10, 10}, .words = 1000},
                                             {.budget = 200, .full_job = 50, .host = 1000}));
  EXPECT_TRUE(split.streams);
  EXPECT_EQ(Pattern(split), "RRR");
  EXPECT_EQ(split.buffer_bytes, 0);
}

size_t CountOpenBlocks() {
  std::set<ino_t> blocks;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code error;
    struct stat file = {};
    if (std::filesystem::read_symlink(entry, error)
            .string()
            .starts_with("/memfd:ringattn-weights") &&
        stat(entry.path().c_str(), &file) == 0) {
      blocks.insert(file.st_ino);
    }
  }
  return blocks.size();
}

TEST(HostBlockTest, EqualBytesAreKeptOnceUntilTheirLastHolderGoes) {
  ASSERT_OK_AND_ASSIGN(const auto device, kernels::OpenDevice({}));
  std::vector<std::byte> bytes(3'000'001, std::byte{7});
  std::vector<absl::StatusOr<kernels::Buffer>> holders(8);
  {
    std::vector<std::jthread> ranks;
    ranks.reserve(holders.size());
    for (auto& holder : holders) {
      ranks.emplace_back([&] { holder = encoder::KeepOnHost(*device, bytes); });
    }
  }
  for (const auto& holder : holders) {
    ASSERT_OK(holder);
    EXPECT_TRUE(std::ranges::equal(std::span(holder->data(), holder->size()), bytes));
  }
  EXPECT_EQ(CountOpenBlocks(), 1);
  bytes.back() = std::byte{8};
  ASSERT_OK_AND_ASSIGN(const kernels::Buffer other, encoder::KeepOnHost(*device, bytes));
  EXPECT_EQ(CountOpenBlocks(), 2);
  EXPECT_EQ(holders[0]->data()[bytes.size() - 1], std::byte{7});
  holders.clear();
  EXPECT_EQ(CountOpenBlocks(), 1);
}

}  // namespace
}  // namespace ringattn::test
