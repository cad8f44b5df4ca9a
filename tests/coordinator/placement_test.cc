#include "coordinator/scheduling/placement.h"

#include "tests/support/status_matchers.h"

namespace ringattn::coordinator {
namespace {

using testing::ElementsAre;

TEST(ChooseMembers, CrossesBetweenHostsAsSeldomAsItCan) {
  std::map<int, std::string> hosts;
  for (int rank = 0; rank < 9; ++rank) hosts[rank] = std::string(1, "cba"[rank % 3]);
  EXPECT_THAT(ChooseMembers({0, 1, 2, 3, 4, 5, 6, 7, 8}, 9, hosts),
              ElementsAre(0, 3, 6, 1, 4, 7, 2, 5, 8));
  EXPECT_THAT(ChooseMembers({0, 7, 2, 1, 3, 4}, 2, hosts), ElementsAre(1, 7));
  EXPECT_THAT(ChooseMembers({0, 7, 5, 1, 2, 4}, 4, hosts), ElementsAre(1, 4, 7, 5));
}

TEST(Combine, TakesTheSlowestRateThatWasMeasured) {
  const internal::Hardware all = Combine({{.flops = 3, .node_bytes = 5, .latency_seconds = 1},
                                          {.flops = 2, .network_bytes = 4, .latency_seconds = 6}},
                                         {{0, "a"}, {1, "b"}, {2, "a"}});
  EXPECT_THAT(all, testing::FieldsAre(2, 2, 0, 5, 4, 6));
}

class PlaceTest : public testing::Test {
 protected:
  PlaceTest() {
    for (int rank = 0; rank < 8; ++rank) epoch_.budgets[rank] = int64_t{1} << 40;
    job_.execution.set_cp_size(8);
  }

  Placement Placed(Strategy strategy) {
    job_.execution.set_strategy(static_cast<v1::Strategy>(strategy));
    return Place(job_, epoch_).value().value();
  }

  const internal::ValidSpec spec_ = *internal::ValidSpec::From(
      {.dtype = DType::kBF16, .heads = 8, .head_size = 128, .lengths = {8192}});
  // A slow link, which favours the all-to-all.
  Epoch epoch_ = {.transport = "peer-copy",
                  .device = DeviceKind::kCuda,
                  .hardware = {.ranks_per_node = 8, .flops = 1e14, .node_bytes = 1e9}};
  Job job_ = {spec_};
};

TEST_F(PlaceTest, PassesOverAFasterMeshThatDoesNotFit) {
  EXPECT_EQ(Placed(Strategy::kAuto).layout.mesh.strategy(), Strategy::kUlysses);
  epoch_.hardware.node_bytes = 1e13;
  const Placement fastest = Placed(Strategy::kAuto);
  EXPECT_EQ(fastest.layout.mesh.strategy(), Strategy::kRing);
  epoch_.budgets[3] = Placed(Strategy::kUlysses).bytes;
  ASSERT_LT(epoch_.budgets[3], fastest.bytes);
  EXPECT_EQ(Placed(Strategy::kAuto).layout.mesh.strategy(), Strategy::kUlysses);
}

TEST_F(PlaceTest, CountsAFixedInboxApart) {
  constexpr int64_t kTwoShards = int64_t{2} * 1024 * 8 * 256 * 2;
  const int64_t whole = Placed(Strategy::kRing).bytes;
  epoch_.inbox_bytes = kTwoShards;
  EXPECT_EQ(Placed(Strategy::kRing).bytes, whole - kTwoShards);
  epoch_.inbox_bytes = kTwoShards - 1;
  EXPECT_TRUE(test::FailsWith(Place(job_, epoch_), absl::StatusCode::kResourceExhausted,
                              "8388608 bytes on each of 8 ranks, but the limit of peer-copy is"));
}

TEST_F(PlaceTest, GivesNoRankTooFewTokens) {
  const auto ranks = [&](int64_t tokens) {
    return ChooseCpSize(spec_, Strategy::kAuto, {1e15, tokens}, epoch_.device, epoch_.hardware, 8);
  };
  EXPECT_EQ(ranks(256), 1);
  EXPECT_EQ(ranks(1 << 20), 8);
}

}  // namespace
}  // namespace ringattn::coordinator
