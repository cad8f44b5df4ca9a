// The membership, on a fake clock and with no process.
#include "coordinator/cluster/membership.h"

#include <array>

#include "daemon/process.h"
#include "tests/coordinator/jobs.h"
#include "tests/support/status_matchers.h"

namespace ringattn::coordinator {
namespace {

using absl::StatusCode;
using test::FailsWith;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

struct FakeLink : WorkerLink {
  void Send(const internal::CoordinatorMessage& message) override {
    if (message.has_form()) form = message.form();
    if (message.has_offers()) offers = message.offers();
  }
  void Close() override { closed = true; }

  internal::FormEpoch form;
  internal::Offers offers;
  bool closed = false;
};

class MembershipTest : public testing::Test {
 protected:
  static internal::Hello Hello(int rank, const std::string& model = "") {
    internal::Hello hello;
    hello.set_version(daemon::kVersion);
    hello.mutable_rank()->set_rank(rank);
    hello.mutable_rank()->set_device("cpu");
    hello.mutable_rank()->set_host("node" + std::to_string(rank));
    if (!model.empty()) hello.mutable_model()->mutable_description()->set_fingerprint(model);
    return hello;
  }

  absl::Status Join(const internal::Hello& hello) {
    return membership_.Join(hello, "", links_[hello.rank().rank() % 3], now_);
  }

  // The `alive` ranks beat, and connect when asked.
  void Pass(int seconds, const std::vector<int>& alive) {
    for (int second = 0; second < seconds; ++second) {
      membership_.Tick(now_ += absl::Seconds(1));
      for (const int rank : alive) {
        internal::WorkerMessage message;
        message.mutable_formed()->set_epoch(links_[rank].form.epoch());
        message.mutable_formed()->set_free_bytes(100);
        if (std::ranges::count(links_[rank].form.members(), cut_off_) > 0) {
          message.mutable_formed()->mutable_failure()->set_message("some are cut off");
          if (rank != cut_off_) message.mutable_formed()->add_unreachable(cut_off_);
        }
        membership_.Receive(rank, links_[rank], message, now_);
      }
    }
  }

  void StartAll(const std::string& model = "") {
    for (const int rank : {0, 1, 2}) ASSERT_OK(Join(Hello(rank, model)));
    Pass(1, {0, 1, 2});
  }

  void Restart(int rank, const std::string& model) {
    membership_.Leave(rank, links_[rank]);
    Pass(1, {0, 1, 2});
    ASSERT_OK(Join(Hello(rank, model)));
    Pass(1, {0, 1, 2});
  }

  // The ranks that take jobs, which are also those that the status lists.
  std::vector<int> Serving() const {
    std::vector<int> ranks;
    const v1::ServiceStatus status = membership_.Describe();
    const std::shared_ptr<const Epoch> epoch = scheduler_.epoch();
    for (const v1::Rank& rank : status.ranks()) {
      ranks.push_back(rank.rank());
      EXPECT_TRUE(epoch && epoch->budgets.contains(rank.rank()));
    }
    EXPECT_EQ(epoch ? epoch->budgets.size() : 0, ranks.size());
    return ranks;
  }

  std::string Fingerprint() const { return (*membership_.model())->description().fingerprint(); }

  int cut_off_ = -1;  // No other rank can reach it.
  absl::Time now_ = absl::UnixEpoch();
  std::array<FakeLink, 3> links_;
  Scheduler scheduler_{{}};
  Membership membership_{{.ranks = 3}, scheduler_};
};

TEST_F(MembershipTest, IsReadyOnlyOnceEveryRankHasJoined) {
  for (const int rank : {0, 2}) ASSERT_OK(Join(Hello(rank)));
  Pass(60, {0, 2});
  EXPECT_FALSE(membership_.ready());
  ASSERT_OK(Join(Hello(1)));
  Pass(1, {0, 1, 2});
  EXPECT_TRUE(membership_.ready());
}

TEST_F(MembershipTest, ARestartedCoordinatorMakesDoWithTheSurvivors) {
  internal::Hello hello = Hello(1);
  hello.set_rejoining(true);
  ASSERT_OK(Join(hello));
  Pass(6, {1});
  EXPECT_TRUE(membership_.ready());
}

TEST_F(MembershipTest, DropsASilentRankAndEndsItsEpoch) {
  StartAll();
  ASSERT_OK_AND_ASSIGN(const Reservation job, scheduler_.Reserve(JobOf(3), Briefly()));
  Pass(9, {0, 2});
  EXPECT_FALSE(job.epoch->ended.stop_requested());
  Pass(2, {0, 2});
  EXPECT_TRUE(job.epoch->ended.stop_requested());
  EXPECT_TRUE(links_[1].closed);
  ASSERT_OK_AND_ASSIGN(const Reservation next, scheduler_.Reserve(JobOf(2), Briefly()));
  EXPECT_THAT(next.ranks, ElementsAre(0, 2));
}

TEST_F(MembershipTest, ItsOwnPauseIsNoRanksFault) {
  StartAll();
  membership_.Tick(now_ += absl::Minutes(1));
  EXPECT_EQ(membership_.Describe().ranks_size(), 3);
}

TEST_F(MembershipTest, IgnoresAnOldEpochsMessages) {
  StartAll();
  const std::string old = links_[0].form.epoch();
  membership_.Abandon(old, "a test");
  membership_.Tick(now_);
  internal::WorkerMessage message;
  const auto offer = [&](const std::string& epoch) {
    for (const int rank : {2, 0, 1}) {
      message.mutable_offer()->set_epoch(epoch);
      message.mutable_offer()->set_value(std::to_string(rank));
      membership_.Receive(rank, links_[rank], message, now_);
    }
  };
  offer(old);
  membership_.Abandon(old, "a late failure");
  EXPECT_EQ(links_[0].offers.values_size(), 0);
  offer(links_[0].form.epoch());
  EXPECT_THAT(links_[0].offers.values(), ElementsAre("0", "1", "2"));
}

TEST_F(MembershipTest, ARankThatRejoinsLetsRunningJobsFinish) {
  StartAll();
  membership_.Leave(1, links_[1]);
  Pass(1, {0, 2});
  ASSERT_OK_AND_ASSIGN(Reservation job, scheduler_.Reserve(JobOf(2), Briefly()));
  ASSERT_OK(Join(Hello(1)));
  Pass(5, {0, 1, 2});
  EXPECT_FALSE(job.epoch->ended.stop_requested());
  job = {};
  Pass(1, {0, 1, 2});
  EXPECT_OK(scheduler_.Reserve(JobOf(3), Briefly()));
}

TEST_F(MembershipTest, ARankThatIsLostEndsNoRingThatItIsNotIn) {
  StartAll();
  ASSERT_OK_AND_ASSIGN(Reservation job, scheduler_.Reserve(JobOf(2), Briefly()));
  membership_.Leave(2, links_[2]);
  Pass(5, {0, 1});
  EXPECT_FALSE(job.epoch->ended.stop_requested());
  EXPECT_TRUE(job.epoch->DepartureOf(2).stop_requested());
  EXPECT_FALSE(job.epoch->DepartureOf(1).stop_requested());
  EXPECT_TRUE(FailsWith(scheduler_.Reserve(JobOf(2), Briefly()), StatusCode::kCancelled));
  EXPECT_THAT(scheduler_.Reserve(JobOf(1), Briefly())->ranks, ElementsAre(0));
  job = {};
  Pass(1, {0, 1});
  EXPECT_OK(scheduler_.Reserve(JobOf(2), Briefly()));
}

TEST_F(MembershipTest, NeitherAStalledRingNorAJobOnOneRankDelaysARanksReturn) {
  StartAll();
  membership_.Leave(1, links_[1]);
  Pass(1, {0, 2});
  const auto paused = std::make_shared<Requester>();
  paused->BeginWait(now_ - kPatience);
  ASSERT_OK_AND_ASSIGN(const Reservation ring, scheduler_.Reserve(JobOf(2), Briefly(), paused));
  ASSERT_OK_AND_ASSIGN(const Reservation alone, scheduler_.Reserve(JobOf(1), Briefly()));
  ASSERT_OK(Join(Hello(1)));
  Pass(1, {0, 1, 2});
  EXPECT_EQ(scheduler_.counts().running, 1);
  EXPECT_OK(scheduler_.Reserve(JobOf(3), Briefly()));
}

TEST_F(MembershipTest, TakesACopyOfTheModelFromAnotherFolder) {
  for (const int rank : {0, 1}) {
    internal::Hello hello = Hello(rank);
    v1::Model& model = *hello.mutable_model()->mutable_description();
    model.set_fingerprint("the same");
    model.set_name(rank == 0 ? "from/the-hub" : "a-copy");
    model.set_revision(rank == 0 ? "a commit" : "");
    EXPECT_OK(Join(hello));
  }
  EXPECT_EQ(membership_.Describe().ranks_size(), 2);
}

TEST_F(MembershipTest, RefusesAWorkerThatDoesNotBelong) {
  ASSERT_OK(Join(Hello(0)));
  EXPECT_TRUE(FailsWith(Join(Hello(0)), StatusCode::kAlreadyExists, "rank 0"));
  EXPECT_TRUE(FailsWith(Join(Hello(3)), StatusCode::kInvalidArgument, "--rank is 3"));
  std::vector<internal::Hello> odd(3, Hello(1));
  odd[0].set_version("0");
  odd[1].mutable_rank()->set_device("cuda:0");
  odd[2].set_transport("nccl");
  for (const internal::Hello& hello : odd) {
    EXPECT_TRUE(FailsWith(Join(hello), StatusCode::kFailedPrecondition, "rank 1's"));
  }
}

TEST_F(MembershipTest, KeepsOutAndNamesARankWithAnotherModel) {
  for (const int rank : {0, 1, 2}) ASSERT_OK(Join(Hello(rank, rank == 0 ? "odd" : "usual")));
  Pass(60, {0, 1, 2});
  EXPECT_TRUE(membership_.ready());
  EXPECT_THAT(Serving(), ElementsAre(1, 2));
  EXPECT_EQ(Fingerprint(), "usual");
  EXPECT_THAT(membership_.Describe().warnings(),
              ElementsAre(AllOf(StartsWith("On rank 0 (node0)"), HasSubstr("fingerprint odd"))));
  EXPECT_FALSE(links_[0].closed);

  // Its coming and going disturbs nobody.
  const std::string epoch = membership_.Describe().epoch();
  Restart(0, "odd");
  EXPECT_EQ(membership_.Describe().epoch(), epoch);
}

TEST_F(MembershipTest, ARollingUpdateTurnsToTheNewModelHalfWay) {
  StartAll("old");
  const std::stop_token last = scheduler_.epoch()->DepartureOf(2);
  Restart(0, "new");
  EXPECT_EQ(Fingerprint(), "old");
  EXPECT_THAT(Serving(), ElementsAre(1, 2));
  EXPECT_FALSE(last.stop_requested());
  Restart(1, "new");
  EXPECT_EQ(Fingerprint(), "new");
  EXPECT_THAT(Serving(), ElementsAre(0, 1));
  EXPECT_THAT(links_[2].form.members(), ElementsAre(0, 1));
  EXPECT_TRUE(last.stop_requested());
  Restart(2, "new");
  EXPECT_THAT(Serving(), ElementsAre(0, 1, 2));
  EXPECT_THAT(membership_.Describe().warnings(), IsEmpty());
}

TEST_F(MembershipTest, AMinoritysModelIsServedOnlyOnceNoWorkerHasTheOld) {
  StartAll("old");
  Restart(0, "new");
  membership_.Leave(1, links_[1]);
  Pass(60, {0, 2});
  EXPECT_EQ(Fingerprint(), "old");
  membership_.Leave(2, links_[2]);
  Pass(1, {0});
  EXPECT_EQ(Fingerprint(), "new");
  EXPECT_THAT(Serving(), ElementsAre(0));
}

TEST_F(MembershipTest, GoesOnWithoutARankThatIsCutOffAndTriesItLessAndLessOften) {
  cut_off_ = 0;
  StartAll();
  Pass(2, {0, 1, 2});
  EXPECT_THAT(Serving(), ElementsAre(1, 2));
  EXPECT_THAT(membership_.Describe().warnings(), ElementsAre(HasSubstr("cut off from ranks 1-2")));

  std::vector<int> waits;
  for (int second = 0, last = 0; second < 600; ++second) {
    Pass(1, {0, 1, 2});
    if (links_[0].form.members_size() == 3) waits.push_back(second - std::exchange(last, second));
    EXPECT_EQ(membership_.Describe().ranks_size(), 2);
    links_[0].form.clear_members();
  }
  EXPECT_THAT(waits, ElementsAre(4, 11, 21, 41, 81, 161, 161));

  cut_off_ = -1;
  Pass(161, {0, 1, 2});
  EXPECT_THAT(Serving(), ElementsAre(0, 1, 2));
  EXPECT_THAT(membership_.Describe().warnings(), IsEmpty());
}

TEST_F(MembershipTest, ALinkThatBreaksBetweenLiveRanksEndsTheEpoch) {
  StartAll();
  const std::stop_token ended = scheduler_.epoch()->ended;
  cut_off_ = 0;
  Pass(1, {0});
  membership_.Tick(now_ += absl::Seconds(2));
  Pass(2, {1, 2});
  EXPECT_FALSE(ended.stop_requested());
  Pass(1, {0, 1, 2});
  EXPECT_TRUE(ended.stop_requested());
  Pass(3, {0, 1, 2});
  EXPECT_THAT(Serving(), ElementsAre(1, 2));
}

TEST_F(MembershipTest, GivesConnectingADeadline) {
  for (const int rank : {0, 1, 2}) ASSERT_OK(Join(Hello(rank)));
  for (int second = 0; second <= 120; ++second) {
    membership_.Tick(now_ += absl::Seconds(1));
    EXPECT_EQ(membership_.Describe().ranks_size(), second < 120 ? 3 : 2);
    for (const int rank : {0, 1, 2}) {
      internal::WorkerMessage message;
      if (rank != 1) message.mutable_offer()->set_epoch(links_[rank].form.epoch());
      membership_.Receive(rank, links_[rank], message, now_);
    }
  }
  EXPECT_EQ(links_[0].form.connect_seconds(), 120);
  Pass(1, {0, 1, 2});
  EXPECT_THAT(Serving(), ElementsAre(0, 2));
  EXPECT_THAT(membership_.Describe().warnings(), ElementsAre(HasSubstr("--connect-timeout")));
}

TEST_F(MembershipTest, BlamesNobodyForAPeerThatDiesWhileTheyConnect) {
  StartAll();
  cut_off_ = 0;
  membership_.Abandon(links_[0].form.epoch(), "a test");
  Pass(1, {1, 2});
  membership_.Leave(0, links_[0]);
  Pass(1, {1, 2});
  EXPECT_THAT(Serving(), ElementsAre(1, 2));
  EXPECT_THAT(membership_.Describe().warnings(), IsEmpty());
}

TEST_F(MembershipTest, PassesOnTheRanksWarnings) {
  for (const int rank : {0, 1, 2}) {
    internal::Hello hello = Hello(rank);
    hello.mutable_rank()->set_device_uuid(rank == 0 ? "GPU-a" : "GPU-b");
    hello.add_warnings("the kernel is slow.");
    ASSERT_OK(Join(hello));
  }
  Pass(1, {0, 1});
  internal::WorkerMessage message;
  message.mutable_formed()->set_epoch(links_[2].form.epoch());
  message.mutable_formed()->add_warnings("the link is slow.");
  membership_.Receive(2, links_[2], message, now_);
  EXPECT_THAT(
      membership_.Describe().warnings(),
      ElementsAre("On ranks 0-2, the kernel is slow.", "On rank 2 (node2), the link is slow.",
                  StartsWith("On ranks 1-2, the workers share one GPU, GPU-b.")));
}

}  // namespace
}  // namespace ringattn::coordinator
