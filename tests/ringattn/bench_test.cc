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
