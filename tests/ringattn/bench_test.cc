#include "worker/bench/bench.h"

#include <nlohmann/json.hpp>

#include "tests/ringattn/cluster.h"
#include "tests/support/status_matchers.h"
#include "worker/bench/sample_check.h"

namespace ringattn::test {
namespace {

using internal::Group;
using internal::ValidSpec;

constexpr int64_t kTokens = 301;
constexpr double kFlopsPerPair = 2 * 4 * (24 + 16);

ValidSpec CausalSpec() {
  return ValidSpec::From({.heads = 4,
                          .kv_heads = 2,
                          .head_size = 24,
                          .v_head_size = 16,
                          .lengths = {kTokens},
                          .causal = true,
                          .alibi_slopes = {0.5, 0.1, 0.01, 0.001}})
      .value();
}

TEST(BenchAttend, RanksAgreeOnTheCallsAndShareTheWork) {
  ASSERT_OK_AND_ASSIGN(const auto cluster,
                       Cluster::Create(DeviceKind::kCpu, 4, TransportKind::kGloo));
  const ValidSpec spec = CausalSpec();
  std::vector<worker::BenchTimes> times(4);
  ASSERT_OK(cluster->Run(4, [&](kernels::Device& device, const Group& group) -> absl::Status {
    ASSIGN_OR_RETURN(times[group.rank],
                     worker::BenchAttend(device, group, spec,
                                         ChooseLayout(spec, 4, Strategy::kHybrid), {}, 0.01));
    return absl::OkStatus();
  }));
  double flops = 0;
  for (const worker::BenchTimes& rank : times) {
    EXPECT_EQ(rank.calls, times[0].calls);
    EXPECT_GT(rank.median_ms, 0);
    EXPECT_GT(rank.error, 0);
    flops += rank.flops;
  }
  EXPECT_EQ(flops, kFlopsPerPair * kTokens * (kTokens + 1) / 2);
}

TEST(BenchAttend, TracesEveryStepOfARingShare) {
  ASSERT_OK_AND_ASSIGN(const auto cluster,
                       Cluster::Create(DeviceKind::kCpu, 1, TransportKind::kGloo));
  const ValidSpec spec = CausalSpec();
  ASSERT_OK_AND_ASSIGN(const worker::BenchTimes times,
                       worker::BenchAttend(cluster->device(0), {&cluster->transport(0)}, spec,
                                           ChooseLayout(spec, 4, Strategy::kRing),
                                           {.ring_share = true, .ring_share_rank = 2}, 0.01, true));
  const nlohmann::json trace = nlohmann::json::parse(times.trace);
  std::map<std::string, int> counts;
  for (const nlohmann::json& event : trace["traceEvents"]) ++counts[event.value("cat", "")];
  EXPECT_EQ(counts["compute"], 3 * 4);
  EXPECT_EQ(counts["transfer"], 3 * 3);
}

TEST(BenchAttend, TracesEveryChunkOfAShareOfUlysses) {
  ASSERT_OK_AND_ASSIGN(const auto cluster,
                       Cluster::Create(DeviceKind::kCpu, 1, TransportKind::kGloo));
  const auto run = [&](int heads) {
    const ValidSpec spec =
        *ValidSpec::From({.heads = heads, .head_size = 8, .lengths = {300}, .causal = true});
    internal::Layout layout = ChooseLayout(spec, 4, Strategy::kUlysses);
    layout.head_chunks = 3;
    return worker::BenchAttend(cluster->device(0), {&cluster->transport(0)}, spec, layout,
                               {.ring_share = true, .ring_share_rank = 2}, 0.01, true);
  };
  ASSERT_OK_AND_ASSIGN(const worker::BenchTimes times, run(16));
  const nlohmann::json trace = nlohmann::json::parse(times.trace);
  std::vector<int> chunks;
  int64_t bytes = 0;
  for (const nlohmann::json& event : trace["traceEvents"]) {
    if (event.value("cat", "") == "compute") chunks.push_back(event["args"]["chunk"]);
    if (event.value("cat", "") == "transfer") bytes += event["args"]["bytes"].get<int64_t>();
  }
  EXPECT_EQ(chunks, (std::vector{0, 1, 2, 0, 1, 2, 0, 1, 2}));
  // Three passes, each with three peers' rows of four heads: Q, K, V, the output and the lse.
  EXPECT_EQ(bytes, 3 * 225 * 4 * (4 * 8 * 2 + 4));
  EXPECT_TRUE(FailsWith(run(6), absl::StatusCode::kInvalidArgument, "cannot share 6 heads"));
}

TEST(BenchAttend, TheSampleCheckNoticesAWrongOutput) {
  ASSERT_OK_AND_ASSIGN(const auto device, kernels::OpenDevice({}));
  ASSERT_OK_AND_ASSIGN(const kernels::Buffer out, device->Allocate(kTokens * 4 * 16 * 2));
  ASSERT_OK(device->Fill(out.data(), 0, out.size()));
  ASSERT_OK_AND_ASSIGN(const double error,
                       worker::SampleError(*device, CausalSpec(), {}, 0, false, out));
  EXPECT_DOUBLE_EQ(error, 1);
}

}  // namespace
}  // namespace ringattn::test
