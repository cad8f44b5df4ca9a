// A rank's warnings and its memory, on hardware that is described here.
#include "worker/topology.h"

#include <gmock/gmock.h>

namespace ringattn::worker {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr auto kAuto = TransportKind::kAuto;
constexpr auto kNccl = TransportKind::kNccl;
constexpr auto kPeerCopy = TransportKind::kPeerCopy;
constexpr Fabric kInfiniBand = {.has_rdma_device = true, .can_lock_memory = true};

// The peers of one rank of `nodes` with eight GPUs each.
std::vector<PeerLink> Peers(int nodes, TransportKind within) {
  std::vector<PeerLink> peers(7, {true, within});
  peers.resize(nodes * 8 - 1, {false, kNccl});
  return peers;
}

TEST(LinkWarnings, AnNvSwitchNodeNeedsNoNetwork) {
  EXPECT_THAT(LinkWarnings(kAuto, {}, Peers(1, kPeerCopy)), IsEmpty());
}

TEST(LinkWarnings, PcieWithoutPeerAccessFallsBackToNccl) {
  EXPECT_THAT(LinkWarnings(kAuto, {}, Peers(1, kNccl)), ElementsAre(HasSubstr("peer access")));
  std::vector<PeerLink> two_sockets = Peers(1, kPeerCopy);
  two_sockets.back().transport = kNccl;
  EXPECT_THAT(LinkWarnings(kPeerCopy, {}, two_sockets), ElementsAre(HasSubstr("peer access")));
  EXPECT_THAT(LinkWarnings(kNccl, {}, Peers(1, kNccl)), IsEmpty());
  EXPECT_THAT(LinkWarnings(kAuto, {.peer_copies_disabled = true}, Peers(1, kNccl)),
              ElementsAre(HasSubstr("NCCL_P2P_DISABLE")));
}

TEST(LinkWarnings, TwoNodesNeedRdma) {
  const std::vector<PeerLink> peers = Peers(2, kPeerCopy);
  EXPECT_THAT(LinkWarnings(kAuto, kInfiniBand, peers), IsEmpty());
  EXPECT_THAT(LinkWarnings(kAuto, {}, peers),
              ElementsAre(AllOf(HasSubstr("sockets"), HasSubstr("/dev/infiniband"))));
  EXPECT_THAT(LinkWarnings(kAuto, {.has_rdma_device = true}, peers),
              ElementsAre(HasSubstr("ulimit -l")));
  Fabric disabled = kInfiniBand;
  disabled.rdma_disabled = true;
  EXPECT_THAT(LinkWarnings(kAuto, disabled, Peers(2, kNccl)),
              ElementsAre(HasSubstr("peer access"), HasSubstr("NCCL_IB_DISABLE")));
}

TEST(LinkWarnings, NameCopiesThatWereLost) {
  EXPECT_THAT(LinkWarnings(kAuto, {.peer_copies_lost = true}, Peers(1, kNccl)),
              ElementsAre(AllOf(HasSubstr("lost"), HasSubstr("IOMMU"))));
}

TEST(NcclDefaults, TurnOffPxnOnlyWhereItCouldHoldUpAnAbort) {
  using testing::Pair;
  EXPECT_THAT(NcclDefaults(kInfiniBand), ElementsAre(Pair("NCCL_NVLS_ENABLE", "0")));
  Fabric container = kInfiniBand;
  container.lacks_cumem_host = true;
  EXPECT_THAT(NcclDefaults(container),
              ElementsAre(Pair("NCCL_NVLS_ENABLE", "0"), Pair("NCCL_PXN_DISABLE", "1")));
  EXPECT_THAT(LinkWarnings(kAuto, container, Peers(2, kPeerCopy)), IsEmpty());  // Its user said 0.
  container.pxn_disabled = true;
  EXPECT_THAT(LinkWarnings(kAuto, container, Peers(1, kPeerCopy)), IsEmpty());
  EXPECT_THAT(LinkWarnings(kAuto, container, Peers(2, kPeerCopy)),
              ElementsAre(AllOf(HasSubstr("PXN"), HasSubstr("SYS_NICE"))));
}

TEST(Warnings, CpusHaveNoFasterPath) {
  const std::vector<PeerLink> peers = {{true, TransportKind::kGloo}, {false, TransportKind::kGloo}};
  EXPECT_THAT(LinkWarnings(kAuto, {.peer_copies_disabled = true}, peers), IsEmpty());
  EXPECT_THAT(DeviceWarnings({}, 3), IsEmpty());
}

TEST(DeviceWarnings, NameASlowerKernelAndASharedGpu) {
  const auto on = [](const char* name, int capability, int sharers = 1) {
    return DeviceWarnings(
        {.kind = DeviceKind::kCuda, .name = name, .compute_capability = capability}, sharers);
  };
  EXPECT_THAT(on("H100", 90), IsEmpty());
  EXPECT_THAT(on("A100", 80), IsEmpty());
  EXPECT_THAT(on("B200", 100), ElementsAre(AllOf(HasSubstr("portable"), HasSubstr("cuDNN"))));
  EXPECT_THAT(
      DeviceWarnings({.kind = DeviceKind::kCuda, .compute_capability = 100, .has_cudnn = true}, 1),
      IsEmpty());
  EXPECT_THAT(on("T4", 75), ElementsAre(HasSubstr("unfused")));
  // `ringattn doctor` looks for these words.
  EXPECT_THAT(on("H100", 90, 8), ElementsAre(HasSubstr("more ranks than GPUs")));
}

TEST(Shortfall, IsWhatTheDriverCannotGiveBesideAMargin) {
  constexpr int64_t kGiB = int64_t{1} << 30;
  EXPECT_EQ(Shortfall(55 * kGiB, 58 * kGiB), 0);
  EXPECT_EQ(Shortfall(20 * kGiB, 19 * kGiB), kGiB * 3 / 2);
  EXPECT_EQ(Shortfall(20 * kGiB, 0), 20 * kGiB);
}

TEST(GpuUuid, IsSpeltAsByNvidiaSmi) {
  EXPECT_EQ(GpuUuid({.uuid = "0123456789abcdef0123456789abcdef"}),
            "GPU-01234567-89ab-cdef-0123-456789abcdef");
  EXPECT_EQ(GpuUuid({}), "");
}

}  // namespace
}  // namespace ringattn::worker
