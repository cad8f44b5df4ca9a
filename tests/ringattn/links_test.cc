// Verifying and timing links, over Gloo and over a transport that loses data.
#include "ringattn/transports/links.h"

#include <cstdlib>

#include "ringattn/rates.h"
#include "tests/ringattn/cluster.h"
#include "tests/support/status_matchers.h"
#include "worker/bench/bench_links.h"

namespace ringattn::test {
namespace {

using internal::Group;
using internal::Receive;
using testing::ElementsAre;
using testing::Pair;

constexpr int64_t kBytes = 1 << 16;

// As peer copies behind an IOMMU: the exchange completes, and the inbox keeps what it held. Its
// inbox lasts from job to job, as peer-copy's does.
class LossyTransport final : public internal::MixedTransport {
 public:
  explicit LossyTransport(Transport& real) : real_(real) {}

  void LoseHalfOfAllFrom(int peer) { lost_ = peer; }

  TransportKind kind() const override { return TransportKind::kPeerCopy; }
  TransportKind KindTo(int peer) const override {
    return peer == lost_ ? TransportKind::kPeerCopy : TransportKind::kNccl;
  }
  int rank() const override { return real_.rank(); }
  int size() const override { return real_.size(); }
  absl::StatusOr<kernels::Buffer> ReserveInbox(int64_t bytes) override {
    return kernels::Buffer(inbox_.data(), bytes, [](void*) {});
  }
  absl::Status Start(std::span<const internal::Send> sends,
                     std::span<const Receive> receives) override {
    if (!receives.empty() && receives[0].peer == lost_) kept_ = inbox_.substr(kBytes / 2);
    return real_.Start(sends, receives);
  }
  absl::Status Finish() override {
    absl::Status status = real_.Finish();
    std::exchange(kept_, "").copy(&inbox_[kBytes / 2], kBytes / 2);
    return status;
  }
  absl::Status Drain() override { return real_.Drain(); }
  void Abort() override { real_.Abort(); }

 private:
  Transport& real_;
  int lost_ = -1;
  std::string inbox_ = std::string(kBytes, 0);
  std::string kept_;
};

// The links of the last `ranks` ranks, by their two ends. Rank 0 of them uses `first`, if it is
// set.
std::map<std::pair<int, int>, worker::IncomingLink> TryLinks(Cluster& cluster, int ranks,
                                                             uint64_t seed,
                                                             internal::Transport* first = nullptr) {
  std::vector<std::vector<worker::IncomingLink>> found(ranks);
  EXPECT_OK(cluster.Run(ranks, [&](kernels::Device& device, Group group) -> absl::Status {
    if (group.rank == 0 && first != nullptr) group.transport = first;
    ASSIGN_OR_RETURN(found[group.rank], worker::BenchLinks(device, group, kBytes, seed));
    return absl::OkStatus();
  }));
  std::map<std::pair<int, int>, worker::IncomingLink> links;
  for (int to = 0; to < ranks; ++to) {
    for (const worker::IncomingLink& link : found[to]) links[{link.from, to}] = link;
  }
  return links;
}

TEST(BenchLinks, TriesEachDirectionOfEachPair) {
  ASSERT_OK_AND_ASSIGN(const auto cluster,
                       Cluster::Create(DeviceKind::kCpu, 4, TransportKind::kGloo));
  std::vector<std::pair<int, int>> tried;
  for (const auto& [ends, link] : TryLinks(*cluster, 3, 1)) {
    tried.push_back(ends);
    EXPECT_TRUE(link.intact);
    EXPECT_GT(link.bytes_per_second, 0);
    EXPECT_EQ(link.transport, TransportKind::kGloo);
  }
  EXPECT_THAT(tried,
              ElementsAre(Pair(0, 1), Pair(0, 2), Pair(1, 0), Pair(1, 2), Pair(2, 0), Pair(2, 1)));
}

TEST(BenchLinks, TheLastTrialsDataDoesNotHideALoss) {
  ASSERT_OK_AND_ASSIGN(const auto cluster,
                       Cluster::Create(DeviceKind::kCpu, 2, TransportKind::kGloo));
  LossyTransport lossy(cluster->transport(0));
  EXPECT_TRUE(TryLinks(*cluster, 2, 100, &lossy).at({1, 0}).intact);
  lossy.LoseHalfOfAllFrom(1);
  const auto links = TryLinks(*cluster, 2, 200, &lossy);
  EXPECT_FALSE(links.at({1, 0}).intact);
  EXPECT_EQ(links.at({1, 0}).transport, TransportKind::kPeerCopy);
  EXPECT_TRUE(links.at({0, 1}).intact);
}

TEST(SlopeRate, LeavesOutTheLatencyAndBoundsTheNoise) {
  const auto at = [](int64_t bytes) { return internal::TimedMessage{bytes, 1e-4 + bytes / 4e11}; };
  EXPECT_NEAR(internal::SlopeRate(at(64 << 20), at(256 << 20)), 4e11, 1);
  EXPECT_DOUBLE_EQ(internal::SlopeRate({250, 0.99}, {1000, 1}), 1500);
  EXPECT_DOUBLE_EQ(internal::SlopeRate({250, 2}, {1000, 1}), 1500);
}

TEST(PeerCopiesDisabled, ReadsTheVariablesAsNcclDoes) {
  const auto with = [](const char* name, const char* value) {
    unsetenv("NCCL_P2P_DISABLE");
    unsetenv("NCCL_P2P_LEVEL");
    setenv(name, value, 1);
    return internal::PeerCopiesDisabled();
  };
  EXPECT_TRUE(with("NCCL_P2P_DISABLE", "1"));
  EXPECT_TRUE(with("NCCL_P2P_LEVEL", "LOC"));
  EXPECT_TRUE(with("NCCL_P2P_LEVEL", "0"));
  EXPECT_FALSE(with("NCCL_P2P_LEVEL", "NVL"));
  EXPECT_FALSE(with("NCCL_P2P_DISABLE", ""));
  EXPECT_FALSE(with("NCCL_P2P_DISABLE", "0"));
}

}  // namespace
}  // namespace ringattn::test
