// How clients share the queue, its limits and the ranks' time, on a fake clock.
#include <algorithm>
#include <array>
#include <deque>
#include <list>
#include <random>
#include <string>

#include "coordinator/scheduling/backlog.h"
#include "coordinator/scheduling/fair_queue.h"
#include "coordinator/scheduling/quota.h"
#include "coordinator/scheduling/retry_delay.h"
#include "coordinator/scheduling/turns.h"
#include "tests/coordinator/jobs.h"
#include "tests/support/status_matchers.h"

namespace ringattn::coordinator {
namespace {

using absl::StatusCode;
using test::FailsWith;

class FairQueueTest : public testing::Test {
 protected:
  void Push(char name, const Flow& flow, double cost, int count = 1) {
    for (; count > 0; --count) queue_.Push(names_.emplace_back(name), flow, cost);
  }

  std::string Serve(size_t count) {
    std::string served;
    while (served.size() < count) {
      const char& first = queue_.front();
      served += first;
      queue_.Serve(first);
      queue_.Erase(first);
    }
    return served;
  }

  std::deque<char> names_;
  FairQueue<char> queue_;
};

TEST_F(FairQueueTest, ClientsGetEqualWorkWhateverTheSizeOfTheirCalls) {
  Push('a', {1}, 1, 100);
  EXPECT_EQ(Serve(10), "aaaaaaaaaa");
  Push('b', {2}, 3, 100);
  EXPECT_EQ(Serve(8), "aaabaaab");
}

TEST_F(FairQueueTest, EachPriorityGetsFourTimesAsMuchAsTheOneBelow) {
  Push('l', {1, v1::PRIORITY_LOW}, 1, 100);
  Push('n', {1, v1::PRIORITY_NORMAL}, 1, 100);
  Push('h', {1, v1::PRIORITY_HIGH}, 1, 100);
  const std::string served = Serve(42);
  EXPECT_EQ(std::ranges::count(served, 'l'), 2);
  EXPECT_EQ(std::ranges::count(served, 'n'), 8);
}

TEST_F(FairQueueTest, ALongJobIsServedUnderAStreamOfShortOnesFromNewClients) {
  Push('L', {0, v1::PRIORITY_LOW}, 10);
  std::string served;
  for (size_t client = 1; client <= 40; ++client) {
    Push('s', {client}, 1);
    served += Serve(1);
  }
  EXPECT_EQ(served.back(), 'L');
}

TEST(Turns, AFewLongJobsShareARankAndKeepNoOtherLaneOut) {
  Turns turns;
  const auto take = [&](Turns::Lane lane, int rank) {
    return turns.Take(lane, std::array{rank}, {}, [asked = 0]() mutable {
      return ++asked > 1 ? absl::CancelledError("gave up") : absl::OkStatus();
    });
  };
  std::vector<Lease> held(Turns::kAtOnce);
  for (Lease& turn : held) {
    ASSERT_OK_AND_ASSIGN(turn, take(Turns::Lane::kLong, 0));
  }
  EXPECT_TRUE(FailsWith(take(Turns::Lane::kLong, 0), StatusCode::kCancelled));
  EXPECT_OK(take(Turns::Lane::kLong, 1));
  EXPECT_OK(take(Turns::Lane::kShort, 0));
  EXPECT_OK(take(Turns::Lane::kRing, 0));
  held.pop_back();
  EXPECT_OK(take(Turns::Lane::kLong, 0));
}

TEST(Turns, OneClientsLongJobsKeepNoOtherClientOut) {
  Turns turns;
  std::vector<Lease> held;
  const auto take = [&](Turns::Lane lane, const Flow& flow) {
    const absl::StatusOr<Lease> turn = turns.Take(lane, std::array{0}, flow, Briefly());
    if (turn.ok()) held.push_back(*turn);
    return turn.ok();
  };
  while (take(Turns::Lane::kLong, {1})) {
  }
  EXPECT_TRUE(take(Turns::Lane::kLong, {2}));
  EXPECT_FALSE(take(Turns::Lane::kLong, {2}));
  EXPECT_TRUE(take(Turns::Lane::kLong, {1, v1::PRIORITY_HIGH}));
  EXPECT_FALSE(take(Turns::Lane::kLong, {3}));
  EXPECT_TRUE(take(Turns::Lane::kRing, {1}));
  EXPECT_FALSE(take(Turns::Lane::kRing, {2}));
}

class QuotaTest : public testing::Test {
 protected:
  bool Take(const std::string& client, int64_t amount = 1, bool silent = false) {
    const auto requester = std::make_shared<Requester>(client);
    requester->BeginWait(now_);
    if (!silent) requester->EndWait();
    Lease lease = quota_.Take(requester, amount, now_);
    if (lease == nullptr) return false;
    calls_.emplace_back(requester, lease);
    return true;
  }

  // A character for each call that got a place.
  std::string Evicted() const {
    std::string marks;
    for (const auto& [requester, lease] : calls_) marks += requester->eviction().ok() ? '.' : 'x';
    return marks;
  }

  absl::Time now_ = absl::UnixEpoch();
  Quota quota_{4, "--limit"};
  std::vector<std::pair<std::shared_ptr<Requester>, Lease>> calls_;
};

TEST_F(QuotaTest, OneClientHasItAllUntilAnotherWantsItsHalf) {
  while (Take("greedy")) {
  }
  while (Take("other")) {
  }
  EXPECT_EQ(Evicted(), "..xx..");
  EXPECT_TRUE(FailsWith(calls_[3].first->eviction(), StatusCode::kResourceExhausted, "--limit"));
  EXPECT_FALSE(Take("greedy"));
  calls_.clear();
  EXPECT_EQ(quota_.used(), 0);
}

TEST_F(QuotaTest, AClientsOnlyCallStaysHoweverLargeItIs) {
  EXPECT_TRUE(Take("large", 100));
  EXPECT_FALSE(Take("small"));
  EXPECT_EQ(Evicted(), ".");
}

TEST_F(QuotaTest, NobodyIsPushedOutForACallThatWouldStillNotFit) {
  for (const char* client : {"a", "a", "a", "b"}) EXPECT_TRUE(Take(client));
  EXPECT_FALSE(Take("c", 2));
  EXPECT_EQ(Evicted(), "....");
}

TEST_F(QuotaTest, CallsThatSendNothingGiveWayOnceTheyHaveHadTime) {
  for (const char* client : {"a", "b", "c"}) EXPECT_TRUE(Take(client, 1, /*silent=*/true));
  EXPECT_TRUE(Take("d"));
  EXPECT_FALSE(Take("e"));
  now_ += kPatience;
  EXPECT_TRUE(Take("e"));
  EXPECT_EQ(Evicted(), "..x..");
}

// One rank, which does a flop each second.
class BacklogTest : public testing::Test {
 protected:
  BacklogTest() { backlog_.Learn({Work::kModel, 1000}, 1000); }

  absl::Status Accept(const std::string& client, double flops, bool batched,
                      absl::Duration timeout = absl::InfiniteDuration()) {
    last_ = std::make_shared<Requester>(client, now_ + timeout);
    const absl::StatusOr<Lease> lease =
        backlog_.Accept(last_, {Work::kModel, flops, v1::PRIORITY_NORMAL, batched, /*passes=*/1});
    if (lease.ok()) calls_.push_back(*lease);
    return lease.status();
  }

  absl::Time now_ = absl::UnixEpoch();
  Backlog backlog_{absl::Hours(1), [this] { return now_; }};
  std::shared_ptr<Requester> last_;
  std::list<Lease> calls_;
};

TEST_F(BacklogTest, RefusesWhatWouldBeLateAndSaysWhenToComeBack) {
  for (int call = 0; call < 20; ++call) EXPECT_OK(Accept("a", 1, true));
  EXPECT_DOUBLE_EQ(backlog_.seconds(), 20);
  const absl::Status refusal = Accept("a", 1, true, absl::Seconds(10));
  EXPECT_TRUE(FailsWith(refusal, StatusCode::kResourceExhausted, "would wait about 20 s"));
  EXPECT_EQ(RetryDelayMs(refusal), "13000");
  now_ += absl::Seconds(13);
  calls_.resize(7);
  EXPECT_OK(Accept("a", 1, true, absl::Seconds(10)));
}

TEST_F(BacklogTest, RefusesNothingForAnotherClientsBacklogOrForALongJob) {
  for (int call = 0; call < 1000; ++call) EXPECT_OK(Accept("greedy", 1, true));
  EXPECT_OK(Accept("a", 10'000, false));
  EXPECT_OK(Accept("a", 1, true, absl::Seconds(10)));
}

TEST_F(BacklogTest, AnIdleServiceTriesAnything) {
  EXPECT_OK(Accept("a", 1000, false, absl::Milliseconds(1)));
}

TEST_F(BacklogTest, ACallWithoutADeadlineWaitsForNoLongerThanTheLimit) {
  for (int call = 0; call < 4; ++call) EXPECT_OK(Accept("a", 1000, true));
  EXPECT_TRUE(FailsWith(Accept("a", 1, true), StatusCode::kResourceExhausted, "--queue-timeout"));
}

TEST_F(BacklogTest, AJobCountsForLessAsItRunsAndForNothingWhileItsClientStalls) {
  EXPECT_OK(Accept("a", 100, false));
  last_->computing_ranks = 1;
  now_ += absl::Seconds(60);
  backlog_.Tick(nullptr);
  EXPECT_DOUBLE_EQ(backlog_.seconds(), 40);
  last_->BeginWait(now_ - absl::Seconds(1));
  EXPECT_EQ(backlog_.seconds(), 0);
}

TEST_F(BacklogTest, AStallThatMakesManyCallsLateDoesNotCloseTheService) {
  for (int call = 0; call < 500; ++call) EXPECT_OK(Accept("a", 1, true, absl::Seconds(1000)));
  now_ += absl::Seconds(1000);
  calls_.clear();
  for (int call = 0; call < 100; ++call) ASSERT_OK(Accept("a", 1, true, absl::Seconds(1000)));
  EXPECT_DOUBLE_EQ(backlog_.seconds(), 200);
}

TEST_F(BacklogTest, SmallJobsSayLittleOfAHugeOne) {
  EXPECT_OK(Accept("a", 1e9, false));
  EXPECT_LT(backlog_.seconds(), 1e5);
}

class StreamedBacklogTest : public BacklogTest {
 protected:
  StreamedBacklogTest() {
    const Epoch epoch = {.budgets = {{0, 1}}, .copy_seconds = 100};
    backlog_.Tick(&epoch);
  }
};

TEST_F(StreamedBacklogTest, LoneCallsThatWaitedForWeightsDoNotTurnABurstAway) {
  for (int call = 0; call < 100; ++call) {
    backlog_.Learn({.kind = Work::kModel, .flops = 1, .passes = 1}, 105);
  }
  for (int call = 0; call < 50; ++call) ASSERT_OK(Accept("a", 1, true, absl::Seconds(300)));
  EXPECT_DOUBLE_EQ(backlog_.seconds(), 50);
}

TEST_F(StreamedBacklogTest, ACallWithItsOwnPassTakesTheLongerOfItsCopiesAndItsArithmetic) {
  EXPECT_OK(Accept("a", 1, false));
  EXPECT_DOUBLE_EQ(backlog_.seconds(), 100);
  EXPECT_OK(Accept("a", 300, false));
  EXPECT_DOUBLE_EQ(backlog_.seconds(), 400);
}

TEST_F(StreamedBacklogTest, AnAttemptThatHidItsCopiesGivesTheRate) {
  for (int call = 0; call < 100; ++call) {
    backlog_.Learn({.kind = Work::kModel, .flops = 200, .passes = 1}, 400);
  }
  EXPECT_OK(Accept("a", 10, true));
  EXPECT_NEAR(backlog_.seconds(), 20, 1e-3);
}

// Calls arrive at random, and the rank takes them in order and drops each at its deadline. It is
// half as fast as the backlog believes at first.
TEST_F(BacklogTest, CompletesNearlyAllThatItCanAtAnyOverload) {
  constexpr double kSeconds = 2;
  constexpr int kCapacity = 1000;
  for (const int overload : {3, 10}) {
    std::mt19937 random(overload);
    std::exponential_distribution<double> gap(overload / kSeconds);
    std::deque<absl::Time> deadlines;
    absl::Time began = now_;
    int completed = 0;
    const absl::Time end = now_ + absl::Seconds(kCapacity * kSeconds);
    for (absl::Time arrival = now_; arrival < end; arrival += absl::Seconds(gap(random))) {
      while (!deadlines.empty()) {
        const absl::Time done = began + absl::Seconds(kSeconds);
        const absl::Time over = std::max(began, std::min(done, deadlines.front()));
        if (over > arrival) break;
        now_ = began = over;
        if (over == done) backlog_.Learn({Work::kModel, 1000}, 1000 * kSeconds);
        completed += over == done;
        deadlines.pop_front();
        calls_.pop_front();
      }
      now_ = arrival;
      if (deadlines.empty()) began = now_;
      if (Accept("a", 1, true, absl::Seconds(8 * kSeconds)).ok()) {
        deadlines.push_back(last_->deadline());
      }
    }
    EXPECT_GE(completed, 0.95 * kCapacity) << overload;
    calls_.clear();
  }
}

// The first few jobs take a slice each in turn, so later ones delay those before them.
TEST_F(BacklogTest, CompletesNearlyAllThatItCanOfJobsThatShareARank) {
  constexpr double kStep = 0.05;
  constexpr int kCapacity = 100;
  struct Running {
    std::shared_ptr<Requester> requester;
    Lease lease;
    double left = 1;
  };
  for (const int overload : {3, 10}) {
    for (const int timeout : {3, 5, 8}) {
      std::mt19937 random(overload);
      std::bernoulli_distribution arrives(overload * kStep);
      std::list<Running> jobs;
      int completed = 0;
      for (int step = 0; step < kCapacity / kStep; ++step) {
        if (arrives(random) && Accept("a", 1, false, absl::Seconds(timeout)).ok()) {
          jobs.push_back({last_, std::move(calls_.back())});
          calls_.clear();
        }
        const size_t sharing = std::min<size_t>(jobs.size(), SchedulerOptions().slots_per_rank);
        std::for_each_n(jobs.begin(), sharing, [&](Running& job) {
          job.requester->computing_ranks = 1;
          job.left -= kStep / static_cast<double>(sharing);
        });
        now_ += absl::Seconds(kStep);
        backlog_.Tick(nullptr);
        jobs.remove_if([&](const Running& job) {
          if (job.left > 0) return job.requester->deadline() <= now_;
          backlog_.Learn({Work::kModel, 1000}, 1000);
          ++completed;
          return true;
        });
      }
      EXPECT_GE(completed, 0.9 * kCapacity) << overload << " times, within " << timeout;
    }
  }
}

}  // namespace
}  // namespace ringattn::coordinator
