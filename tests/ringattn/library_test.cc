// The public library, as a user's program calls it.
#include <array>
#include <thread>

#include "ringattn/ring.h"
#include "tests/ringattn/mpirun.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

using absl::StatusCode;

absl::StatusOr<std::unique_ptr<Ring>> Alone() {
  return Ring::Connect(0, 1, nullptr, {.device = DeviceKind::kCpu});
}

TEST(Library, TheCpuExampleRuns) { EXPECT_EQ(MpiRun(3, "example_mpi_cpu"), 0); }

TEST(Gloo, CarriesAttentionBetweenProcessesAndRecoversFromAnAbort) {
  EXPECT_EQ(MpiRun(4, "transport_rank gloo"), 0);
}

TEST(Library, AnAttentionMayOutliveItsRing) {
  ASSERT_OK_AND_ASSIGN(std::unique_ptr<Ring> ring, Alone());
  ASSERT_OK_AND_ASSIGN(
      const auto attention,
      ring->Prepare(
          {.dtype = DType::kF32, .heads = 1, .head_size = 1, .lengths = {1}, .kv_lengths = {2}}));
  ring.reset();
  EXPECT_EQ(attention->query_rows(), 1);
  EXPECT_EQ(attention->key_shard()[0], (TokenRange{.length = 2}));
  const float q = 0;
  const std::array<float, 2> keys = {2, 6};
  float out = 0;
  ASSERT_OK(attention->Run({.q = {&q}, .k = {keys.data()}, .v = {keys.data()}, .out = {&out}}));
  EXPECT_FLOAT_EQ(out, 4);
}

TEST(Library, IsExactWhereItCannotRunIn8BitsAndSaysWhy) {
  ASSERT_OK_AND_ASSIGN(const auto ring, Alone());
  AttentionSpec spec = {.heads = 1, .head_size = 64, .lengths = {8}};
  ASSERT_OK_AND_ASSIGN(const auto unasked, ring->Prepare(spec));
  EXPECT_FALSE(unasked->sage());
  EXPECT_EQ(unasked->sage_obstacle(), "");

  spec.sage.emplace();
  ASSERT_OK_AND_ASSIGN(const auto asked, ring->Prepare(spec));
  EXPECT_FALSE(asked->sage());
  EXPECT_TRUE(asked->sage_obstacle().ends_with("runs on cpu")) << asked->sage_obstacle();

  spec.sage = {64, 0, 256};
  EXPECT_TRUE(FailsWith(ring->Prepare(spec), StatusCode::kInvalidArgument, "(64, 0, 256)"));
}

TEST(Library, MasksTheKeysThatNoRankHolds) {
  ASSERT_OK_AND_ASSIGN(const auto ring, Alone());
  const AttentionSpec spec = {
      .dtype = DType::kF32, .heads = 1, .head_size = 1, .lengths = {4}, .causal = true};
  Shards shards = {
      .queries = {{{.length = 4}}},
      .keys = {{{.position = 1, .length = 1}, {.position = 3, .length = 1, .row = 1}}}};
  EXPECT_TRUE(FailsWith(ring->Prepare(spec, {.shards = shards}), StatusCode::kInvalidArgument,
                        "shards.keys has 2 of the 4 tokens of sequence 0"));
  shards.masks_keys = true;
  ASSERT_OK_AND_ASSIGN(const auto attention, ring->Prepare(spec, {.shards = shards}));
  const std::array<float, 4> q = {};
  const std::array<float, 2> keys = {2, 6};
  std::array<float, 4> out = {};
  ASSERT_OK(attention->Run({{q.data()}, {keys.data()}, {keys.data()}, {out.data()}}));
  EXPECT_EQ(out, (std::array<float, 4>{0, 2, 2, 4}));
}

TEST(Library, RefusesShardsThatAreNoPartition) {
  ASSERT_OK_AND_ASSIGN(const auto ring, Alone());
  const std::pair<const char*, std::vector<std::vector<TokenRange>>> cases[] = {
      {"has 2 entries, but there are 1 ranks", {{}, {}}},
      {"is of sequence 1", {{{1, 0, 8, 0}}}},
      {"has 8 tokens from position 1", {{{0, 1, 8, 0}}}},
      {"has -1 tokens", {{{0, 0, -1, 0}}}},
      {"starts at row 5", {{{0, 0, 4, 0}, {0, 4, 4, 5}}}},
      {"out of order", {{{0, 4, 4, 0}, {0, 0, 4, 4}}}},
      {"position 3 of sequence 0 twice", {{{0, 0, 4, 0}, {0, 3, 4, 4}}}},
      {"has 7 of the 8 tokens", {{{0, 0, 7, 0}}}},
  };
  for (const auto& [message, queries] : cases) {
    EXPECT_TRUE(FailsWith(
        ring->Prepare({.heads = 1, .head_size = 8, .lengths = {8}}, {.shards = Shards{queries}}),
        StatusCode::kInvalidArgument, message));
  }
}

TEST(Library, RefusesBadArguments) {
  EXPECT_TRUE(FailsWith(Ring::Connect(2, 2, nullptr), StatusCode::kInvalidArgument, "rank is 2"));
  EXPECT_TRUE(FailsWith(Ring::Connect(0, 2, nullptr), StatusCode::kInvalidArgument, "rendezvous"));
  ASSERT_OK_AND_ASSIGN(const auto ring, Alone());
  EXPECT_TRUE(FailsWith(ring->Prepare({}), StatusCode::kInvalidArgument, "heads is 0"));
}

TEST(Library, AnAbortFromAnotherThreadFailsTheWait) {
  ASSERT_OK_AND_ASSIGN(const auto ring, Alone());
  EXPECT_OK(ring->Wait());
  std::thread(&Ring::Abort, ring.get()).join();
  EXPECT_TRUE(FailsWith(ring->Wait(), StatusCode::kAborted));
}

}  // namespace
}  // namespace ringattn::test
