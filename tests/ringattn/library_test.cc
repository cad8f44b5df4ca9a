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
