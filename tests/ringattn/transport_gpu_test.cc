// The GPU transports: alone in this process, and between processes that may share one GPU.
#include "tests/ringattn/cluster.h"
#include "tests/ringattn/mpirun.h"
#include "tests/ringattn/transport_checks.h"
#include "tests/support/status_matchers.h"
#include "worker/bench/bench.h"

namespace ringattn::test {
namespace {

class GpuTransport : public testing::TestWithParam<TransportKind> {};

TEST_P(GpuTransport, SendsToItselfUntilAborted) {
  SKIP_WITHOUT_GPU();
  ASSERT_OK_AND_ASSIGN(const auto cluster, Cluster::Create(DeviceKind::kCuda, 1, GetParam()));
  internal::Transport& transport = cluster->transport(0);
  EXPECT_OK(CheckAllPairs(cluster->device(0), transport));
  transport.Abort();
  EXPECT_TRUE(FailsWith(CheckAllPairs(cluster->device(0), transport), absl::StatusCode::kAborted));
}

TEST_P(GpuTransport, RunsARingShare) {
  SKIP_WITHOUT_GPU();
  ASSERT_OK_AND_ASSIGN(const auto cluster, Cluster::Create(DeviceKind::kCuda, 1, GetParam()));
  AttentionSpec given = {.heads = 8, .head_size = 128, .lengths = {8192}, .causal = true};
  const auto run = [&] {
    const internal::ValidSpec spec = *internal::ValidSpec::From(given);
    return worker::BenchAttend(cluster->device(0), {&cluster->transport(0)}, spec,
                               ChooseLayout(spec, 8, Strategy::kRing),
                               {.ring_share = true, .ring_share_rank = 3}, 0.01, true);
  };
  EXPECT_OK(run());
  if (kernels::KernelsFor(cluster->device(0).info())[0] != KernelKind::kHopper) return;
  given.sage = Sage{};
  EXPECT_OK(run());
}

TEST_P(GpuTransport, RunsAShareOfUlyssesInChunks) {
  SKIP_WITHOUT_GPU();
  ASSERT_OK_AND_ASSIGN(const auto cluster, Cluster::Create(DeviceKind::kCuda, 1, GetParam()));
  const auto spec = *internal::ValidSpec::From({.heads = 20, .head_size = 128, .lengths = {16392}});
  const internal::Layout layout = ChooseLayout(spec, 4, Strategy::kUlysses);
  ASSERT_EQ(CountHeadChunks(spec, layout), 5);
  EXPECT_OK(worker::BenchAttend(cluster->device(0), {&cluster->transport(0)}, spec, layout,
                                {.ring_share = true, .ring_share_rank = 3}, 0.01, true));
}

TEST_P(GpuTransport, CarriesAttentionBetweenProcessesAndRecoversFromAnAbort) {
  SKIP_WITHOUT_GPU();
  EXPECT_EQ(MpiRun(4, "transport_rank " + std::string(Name(GetParam()))), 0);
}

INSTANTIATE_TEST_SUITE_P(Kinds, GpuTransport,
                         testing::Values(TransportKind::kNccl, TransportKind::kPeerCopy),
                         [](const auto& info) {
                           return info.param == TransportKind::kNccl ? "nccl" : "peer_copy";
                         });

TEST(PeerCopy, UsesNcclBetweenNodes) {
  SKIP_WITHOUT_GPU();
  EXPECT_EQ(MpiRun(3, "transport_rank two-nodes"), 0);
}

TEST(PeerCopy, UsesNcclWhereCopiesAreLost) {
  SKIP_WITHOUT_GPU();
  EXPECT_EQ(MpiRun(3, "transport_rank lost-copies"), 0);
}

TEST(PeerCopy, ObeysNcclP2pDisable) {
  SKIP_WITHOUT_GPU();
  EXPECT_EQ(MpiRun(3, "transport_rank no-p2p"), 0);
}

TEST(Library, TheCudaExampleRuns) {
  SKIP_WITHOUT_GPU();
  EXPECT_EQ(MpiRun(3, "example_mpi_cuda"), 0);
}

}  // namespace
}  // namespace ringattn::test
