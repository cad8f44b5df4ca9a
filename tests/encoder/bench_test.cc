#include "worker/bench/bench.h"

#include "tests/encoder/harness.h"
#include "tests/ringattn/cluster.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

absl::StatusOr<std::vector<worker::BenchTimes>> Bench(const std::vector<int64_t>& lengths) {
  const TempFolder folder;
  TinyBert().Save(folder);
  std::vector<worker::BenchTimes> times(2);
  ASSIGN_OR_RETURN(const auto cluster, Cluster::Create(DeviceKind::kCpu, 2, std::nullopt));
  RETURN_IF_ERROR(cluster->Run(2, [&](auto& device, const auto& group) -> absl::Status {
    ASSIGN_OR_RETURN(const auto model, encoder::Model::Load(device, folder.path(), {}));
    ASSIGN_OR_RETURN(
        times[group.rank],
        worker::BenchEncode(device, group, *model, {.lengths = lengths, .layout = {{1, 2}}},
                            /*seconds=*/0.01));
    return absl::OkStatus();
  }));
  return times;
}

TEST(BenchEncodeTest, CountsTheWorkAndChecksASample) {
  ASSERT_OK_AND_ASSIGN(const auto times, Bench({20, 20, 20}));
  EXPECT_EQ(times[0].calls, times[1].calls);
  EXPECT_GT(times[0].median_ms, 0);
  EXPECT_LE(times[0].error, ModelTolerance(DType::kF32));
  EXPECT_EQ(times[0].kernel, KernelKind::kCpu);
  const double per_token = 2 * (4 * 24 * 24 + 2 * 24 * 40) + 4 * 20 * 24;
  EXPECT_DOUBLE_EQ(times[0].flops + times[1].flops, 60 * TinyBert::kLayers * per_token);
}

TEST(BenchEncodeTest, RefusesALengthPastTheLimit) {
  EXPECT_TRUE(FailsWith(Bench({int64_t{1} << 40}), absl::StatusCode::kInvalidArgument, "1 to 300"));
}

}  // namespace
}  // namespace ringattn::test
