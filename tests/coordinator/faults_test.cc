// Whom the coordinator blames when ranks cannot connect, and how it words its warnings.
#include "coordinator/cluster/faults.h"

#include <gmock/gmock.h>

#include "coordinator/cluster/warnings.h"

namespace ringattn::coordinator {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Key;
using testing::Pair;
using testing::StartsWith;

std::vector<ConnectReport> Members(int hosts, int per_host) {
  std::vector<ConnectReport> reports(static_cast<size_t>(hosts) * per_host);
  for (int rank = 0; rank < hosts * per_host; ++rank) {
    reports[rank] = {.rank = rank, .host = "node" + std::to_string(rank / per_host)};
  }
  return reports;
}

TEST(FindFaults, TakesOutAHostThatIsCutOffInEitherDirection) {
  for (const bool inbound : {true, false}) {
    std::vector<ConnectReport> reports = Members(3, 2);
    for (ConnectReport& report : reports) {
      report.failure = "some ranks cannot reach each other";
      if (inbound && report.rank >= 2) report.unreachable = {0, 1};
      if (!inbound && report.rank < 2) report.unreachable = {2, 3, 4, 5};
    }
    const std::string reason = "it is cut off from ranks 2-5";
    EXPECT_THAT(FindFaults(reports), ElementsAre(Pair(0, reason), Pair(1, reason)));
  }
}

TEST(FindFaults, KeepsOneWholeSideOfAnEvenSplit) {
  std::vector<ConnectReport> reports = Members(2, 2);
  reports[0].unreachable = reports[1].unreachable = {2, 3};
  reports[2].unreachable = reports[3].unreachable = {0, 1};
  EXPECT_THAT(FindFaults(reports), ElementsAre(Key(2), Key(3)));
  reports[0].on_trial = reports[1].on_trial = true;
  EXPECT_THAT(FindFaults(reports), ElementsAre(Key(0), Key(1)));
}

TEST(FindFaults, TakesOutOneEndOfOneBrokenLink) {
  std::vector<ConnectReport> reports = Members(3, 1);
  reports[0].unreachable = {1, 7};
  EXPECT_THAT(FindFaults(reports), ElementsAre(Pair(1, "it is cut off from rank 0")));
}

TEST(FindFaults, FollowsTheStrongestSignThatSinglesRanksOut) {
  std::vector<ConnectReport> reports = Members(2, 2);
  EXPECT_THAT(FindFaults(reports), ElementsAre(Key(2), Key(3)));
  reports[0].late = true;
  EXPECT_THAT(FindFaults(reports), ElementsAre(Pair(0, HasSubstr("--connect-timeout"))));
  reports[1].failure = "no such address";
  EXPECT_THAT(FindFaults(reports), ElementsAre(Pair(1, HasSubstr("no such address"))));
  for (ConnectReport& report : reports) report.failure = "a peer has gone";
  EXPECT_THAT(FindFaults(reports), ElementsAre(Key(0)));
  reports[2].on_trial = true;
  EXPECT_THAT(FindFaults(reports), ElementsAre(Key(2)));
}

TEST(FindFaults, HalvesTheRanksOfOneHost) {
  EXPECT_THAT(FindFaults(Members(1, 5)), ElementsAre(Key(3), Key(4)));
  EXPECT_THAT(FindFaults(Members(1, 1)), ElementsAre(Key(0)));
}

TEST(Warnings, RanksWithOneWarningShareASentence) {
  const std::vector<RankWarning> warnings = {
      {9, "b", "x."}, {0, "a", "x."}, {1, "a", "x."}, {1, "a", "y."}, {2, "a", "x."}};
  EXPECT_THAT(MergeWarnings(warnings), ElementsAre("On ranks 0-2, 9, x.", "On rank 1 (a), y."));
}

v1::ServiceStatus WithGpus(const std::vector<std::string>& uuids) {
  v1::ServiceStatus status;
  for (const std::string& uuid : uuids) {
    v1::Rank& rank = *status.add_ranks();
    rank.set_rank(status.ranks_size() - 1);
    rank.set_host("a");
    rank.set_device_uuid(uuid);
    rank.set_device_name("H100");
  }
  return status;
}

TEST(Warnings, NameRanksThatShareAGpu) {
  EXPECT_THAT(SharedGpus(WithGpus({"GPU-0", "GPU-1"})), IsEmpty());
  EXPECT_THAT(SharedGpus(WithGpus({"", ""})), IsEmpty());
  EXPECT_THAT(MergeWarnings(SharedGpus(WithGpus({"GPU-0", "GPU-1", "GPU-0"}))),
              ElementsAre(StartsWith("On ranks 0, 2 (a), the workers share one GPU, GPU-0. ")));
}

TEST(Warnings, NameAGpuOfAnotherKind) {
  v1::ServiceStatus status = WithGpus({"GPU-0", "GPU-1", "GPU-2"});
  EXPECT_THAT(OddGpus(status), IsEmpty());
  status.mutable_ranks(0)->set_device_name("A100");
  EXPECT_THAT(MergeWarnings(OddGpus(status)),
              ElementsAre(StartsWith("On rank 0 (a), the GPU is A100, but others are H100. ")));
}

}  // namespace
}  // namespace ringattn::coordinator
