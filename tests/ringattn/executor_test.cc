// The executor and the Gloo transport, with CPU ranks as threads.
#include "ringattn/executor.h"

#include "tests/ringattn/sweep.h"
#include "tests/ringattn/transport_checks.h"
#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

using absl::StatusCode;
using internal::Executor;
using internal::Group;
using internal::ValidSpec;

absl::StatusOr<std::unique_ptr<Cluster>> GlooCluster(int ranks) {
  return Cluster::Create(DeviceKind::kCpu, ranks, TransportKind::kGloo);
}

TEST(Executor, RandomJobsMatchTheReferenceOverGloo) {
  ASSERT_OK_AND_ASSIGN(const auto cluster, GlooCluster(kMaxRanks));
  ExpectCorrectSweep(*cluster, KernelKind::kCpu, 0, 200);
}

TEST(Executor, AHugeBiasHidesFarKeys) {
  ASSERT_OK_AND_ASSIGN(const auto cluster, GlooCluster(3));
  ExpectCorrectSweep(*cluster, KernelKind::kCpu, 0, 6, HiddenBucketsJob);
}

TEST(Executor, SendersKnowWhereTheirBytesLand) {
  ASSERT_OK_AND_ASSIGN(const auto cluster, Cluster::Create(DeviceKind::kCpu, kMaxRanks, {}));
  ExpectCorrectSweep(*cluster, KernelKind::kCpu, 200, 80);
}

TEST(Executor, TakesACallersShardsAndMemory) {
  ASSERT_OK_AND_ASSIGN(const auto gloo, GlooCluster(kMaxRanks));
  ExpectCorrectSweep(*gloo, KernelKind::kCpu, 0, 50, RandomCallersJob);
  ASSERT_OK_AND_ASSIGN(const auto paged,
                       Cluster::Create(DeviceKind::kCpu, kMaxRanks, {}, /*paged=*/true));
  ExpectCorrectSweep(*paged, KernelKind::kCpu, 50, 50, RandomCallersJob);
  ExpectCorrectSweep(*paged, KernelKind::kCpu, 0, 40, RandomCallersSageJob);
}

TEST(Executor, MaskedJobsMatchTheReference) {
  ASSERT_OK_AND_ASSIGN(const auto gloo, GlooCluster(5));
  ExpectCorrectSweep(*gloo, KernelKind::kCpu, 0, 60, RandomMaskedJob);
  ASSERT_OK_AND_ASSIGN(const auto paged, Cluster::Create(DeviceKind::kCpu, 5, {}, /*paged=*/true));
  ExpectCorrectSweep(*paged, KernelKind::kCpu, 60, 60, RandomMaskedJob);
  ExpectCorrectSweep(*paged, KernelKind::kCpu, 0, 45, RandomMaskedSageJob);
}

TEST(Executor, TakesAMasksValuesFromExactlyOnePlace) {
  ASSERT_OK_AND_ASSIGN(const auto device, kernels::OpenDevice({}));
  ASSERT_OK_AND_ASSIGN(const kernels::Buffer buffer, device->Allocate(4096));
  std::byte* data = buffer.data();
  AttentionSpec spec = {.heads = 1, .head_size = 64, .lengths = {8}};
  const auto run = [&](const uint8_t* late) -> absl::Status {
    ASSIGN_OR_RETURN(const auto executor,
                     Executor::Create(*device, {}, *ValidSpec::From(spec), {}, {}));
    return executor->Run(
        {.q = {data}, .k = {data}, .v = {data}, .out = {data}, .block_mask = late});
  };
  const uint8_t late = 1;
  EXPECT_TRUE(FailsWith(run(&late), StatusCode::kInvalidArgument, "but the spec has none"));
  spec.block_mask = RandomBlockMask(spec, 128, 1, 1, 0);
  EXPECT_TRUE(FailsWith(run(&late), StatusCode::kInvalidArgument, "already has its values"));
  spec.block_mask->kept = nullptr;
  EXPECT_TRUE(FailsWith(run(nullptr), StatusCode::kInvalidArgument, "block_mask is null"));
}

TEST(ContextExecutor, RandomJobsMatchTheReference) {
  ASSERT_OK_AND_ASSIGN(const auto cluster, Cluster::Create(DeviceKind::kCpu, kMaxRanks, {}));
  ExpectCorrectSweep(*cluster, KernelKind::kCpu, 0, 60, RandomContextJob);
}

TEST(Executor, RunsWithEmptyShardsAndNoKeys) {
  ASSERT_OK_AND_ASSIGN(const auto cluster, GlooCluster(4));
  ExpectCorrectSweep(*cluster, KernelKind::kCpu, 0, kEmptyJobs, EmptyJob);
}

TEST(Executor, PagesTravelAndRanksAgreeOnCentres) {
  ASSERT_OK_AND_ASSIGN(const auto cluster,
                       Cluster::Create(DeviceKind::kCpu, kMaxRanks, {}, /*paged=*/true));
  ExpectCorrectSweep(*cluster, KernelKind::kCpu, 0, 120, RandomSageJob);
}

TEST(Executor, RefusesEightBitsWhereTheyCannotRun) {
  ASSERT_OK_AND_ASSIGN(const auto device, kernels::OpenDevice({}));
  AttentionSpec spec = {.heads = 1, .head_size = 64, .lengths = {8}, .sage = Sage{}};
  const auto create = [&] { return Executor::Create(*device, {}, *ValidSpec::From(spec), {}, {}); };
  EXPECT_TRUE(FailsWith(create(), StatusCode::kInvalidArgument, "cpu kernel has no 8-bit"));
  spec.head_size = 192;
  EXPECT_TRUE(FailsWith(create(), StatusCode::kInvalidArgument, "and not 192"));
}

TEST(Executor, RefusesTensorsThatItCannotUse) {
  ASSERT_OK_AND_ASSIGN(const auto cluster, GlooCluster(1));
  ASSERT_OK_AND_ASSIGN(const ValidSpec spec,
                       ValidSpec::From({.heads = 1, .head_size = 64, .lengths = {8}}));
  const Group alone = {&cluster->transport(0)};
  ASSERT_OK_AND_ASSIGN(const auto executor, Executor::Create(cluster->device(0), alone, spec,
                                                             {{1, 2}}, {.ring_share = true}));
  ASSERT_OK_AND_ASSIGN(const kernels::Buffer buffer, cluster->device(0).Allocate(4096));
  std::byte* data = buffer.data();
  const std::pair<const char*, AttentionTensors> cases[] = {
      {"q.data is null", {{}, {data}, {data}, {data}}},
      {"must be aligned", {{data}, {data}, {data + 1}, {data}}},
      {"out.stride is 32", {{data}, {data}, {data}, {data, 32}}},
      {"k.stride is 128", {{data}, {data, 128}, {data}, {data}}},
  };
  for (const auto& [message, tensors] : cases) {
    EXPECT_TRUE(FailsWith(executor->Run(tensors), StatusCode::kInvalidArgument, message));
  }
  EXPECT_OK(cluster->transport(0).Drain());
  EXPECT_TRUE(FailsWith(Executor::Create(cluster->device(0), alone, spec, {{1, 2}}, {}),
                        StatusCode::kInvalidArgument, "runs on 2"));
  EXPECT_TRUE(FailsWith(Executor::Create(cluster->device(0), alone, spec, {{1, 2}},
                                         {.ring_share = true, .ring_share_rank = 2}),
                        StatusCode::kInvalidArgument, "ring_rank is 2"));
}

TEST(Executor, RefusesAJobBeyondTheMemoryBudget) {
  ASSERT_OK_AND_ASSIGN(const auto device, kernels::OpenDevice({.memory_budget = 1000}));
  ASSERT_OK_AND_ASSIGN(const auto transport, internal::Connect(*device, {}));
  ASSERT_OK_AND_ASSIGN(const ValidSpec spec,
                       ValidSpec::From({.heads = 8, .head_size = 64, .lengths = {100'000}}));
  EXPECT_TRUE(
      FailsWith(Executor::Create(*device, {transport.get()}, spec, {{1, 2}}, {.ring_share = true}),
                StatusCode::kResourceExhausted, "budget of 1000"));
  EXPECT_EQ(device->allocated_bytes(), 0);
}

TEST(Gloo, CarriesMessagesBetweenAllPairs) {
  for (const int ranks : {1, 3}) {
    ASSERT_OK_AND_ASSIGN(const auto cluster, GlooCluster(ranks));
    EXPECT_OK(cluster->Run(ranks, [](kernels::Device& device, const Group& group) {
      return CheckAllPairs(device, *group.transport);
    }));
  }
}

TEST(Gloo, GathersWithinAGroup) {
  ASSERT_OK_AND_ASSIGN(const auto cluster, GlooCluster(4));
  EXPECT_OK(cluster->Run(3, [](kernels::Device& device, const Group& group) -> absl::Status {
    const std::vector own(2, static_cast<std::byte>(group.rank));
    ASSIGN_OR_RETURN(const std::vector<std::byte> all, AllGather(device, group, own));
    EXPECT_EQ(all.size(), 6U);
    for (size_t i = 0; i < all.size(); ++i) EXPECT_EQ(static_cast<size_t>(all[i]), i / 2);
    return absl::OkStatus();
  }));
}

TEST(Gloo, AbortEndsAWait) {
  ASSERT_OK_AND_ASSIGN(const auto cluster, GlooCluster(2));
  EXPECT_OK(CheckAbort(cluster->transport(0), 1));
}

TEST(Gloo, AStoppedConnectIsAborted) {
  ASSERT_OK_AND_ASSIGN(const auto cluster, GlooCluster(2));
  const std::vector<internal::Rendezvous> rendezvous = ThreadRendezvous(2);
  EXPECT_OK(OnThreads(2, [&](int rank) {
    // Both ranks publish their addresses, and are stopped before they dial.
    std::stop_source stop;
    const auto meet = [&](std::string own) {
      stop.request_stop();
      return rendezvous[rank](std::move(own));
    };
    EXPECT_TRUE(FailsWith(
        internal::Connect(cluster->device(rank),
                          {.rank = rank, .size = 2, .rendezvous = meet, .stop = stop.get_token()}),
        StatusCode::kAborted));
    return absl::OkStatus();
  }));
}

TEST(Connect, RefusesAGpuTransportOnACpu) {
  EXPECT_TRUE(FailsWith(Cluster::Create(DeviceKind::kCpu, 1, TransportKind::kNccl),
                        StatusCode::kInvalidArgument, "transport is nccl"));
}

}  // namespace
}  // namespace ringattn::test
