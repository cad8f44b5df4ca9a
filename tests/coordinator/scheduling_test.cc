// The scheduler, on a fake clock and with no process.
#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <thread>

#include "absl/synchronization/notification.h"
#include "coordinator/scheduling/scheduler.h"
#include "coordinator/scheduling/turns.h"
#include "tests/coordinator/jobs.h"
#include "tests/support/status_matchers.h"

namespace ringattn::coordinator {
namespace {

using absl::StatusCode;
using test::FailsWith;
using testing::ElementsAre;

absl::Status Forever() { return absl::OkStatus(); }

// Tells when its caller has begun to wait.
CancelCheck Announcing(absl::Notification& waiting) {
  return [&waiting, asked = 0]() mutable {
    if (++asked == 3) waiting.Notify();
    return absl::OkStatus();
  };
}

class SchedulerTest : public testing::Test {
 protected:
  SchedulerTest() { SetRanks(4); }

  void SetRanks(int count, bool whole = true, int64_t budget = 100) {
    auto epoch = std::make_shared<Epoch>(Epoch{.ended = end_.get_token(), .whole = whole});
    for (int rank = 0; rank < count; ++rank) {
      epoch->budgets[rank] = budget;
      epoch->hosts[rank] = "host";
      epoch->departures[rank] = departures_[rank].get_token();
    }
    scheduler_.SetEpoch(epoch);
  }

  absl::StatusOr<Lease> TakeTurn(const Reservation& job, const CancelCheck& cancelled) {
    return turns_.Take(Turns::Lane::kRing, job.ranks, {}, cancelled);
  }

  // Returns once the job is placed, which it is when it is asked for the second time.
  std::future<absl::StatusOr<Reservation>> Queue(const Job& job, const std::string& client) {
    const auto asked = std::make_shared<std::atomic<int>>();
    const CancelCheck counting = [asked] {
      ++*asked;
      return absl::OkStatus();
    };
    auto waiting = std::async(std::launch::async, [this, &job, client, counting] {
      return scheduler_.Reserve(job, counting, std::make_shared<Requester>(client));
    });
    while (*asked < 2) std::this_thread::yield();
    return waiting;
  }

  const absl::Time now_ = absl::UnixEpoch();
  std::stop_source end_;
  std::array<std::stop_source, 4> departures_;
  Turns turns_;
  Scheduler scheduler_{{.max_calls = 2}};
};

TEST_F(SchedulerTest, DisjointGroupsComputeAtOnceAndOverlappingOnesInTurn) {
  ASSERT_OK_AND_ASSIGN(const Reservation a, scheduler_.Reserve(JobOf(2), Forever));
  ASSERT_OK_AND_ASSIGN(const Reservation b, scheduler_.Reserve(JobOf(2), Forever));
  ASSERT_OK_AND_ASSIGN(const Reservation c, scheduler_.Reserve(JobOf(2, 1, {2, 1}), Forever));
  EXPECT_THAT(a.ranks, ElementsAre(0, 1));
  EXPECT_THAT(b.ranks, ElementsAre(2, 3));
  EXPECT_THAT(c.ranks, ElementsAre(2, 1));

  ASSERT_OK_AND_ASSIGN(Lease first, TakeTurn(a, Briefly()));
  EXPECT_OK(TakeTurn(b, Briefly()));
  EXPECT_TRUE(FailsWith(TakeTurn(c, Briefly()), StatusCode::kCancelled));

  // While c waits for rank 1, b may not overtake it on rank 2.
  absl::Notification waiting;
  auto second = std::async([&] { return TakeTurn(c, Announcing(waiting)).status(); });
  waiting.WaitForNotification();
  EXPECT_TRUE(FailsWith(TakeTurn(b, Briefly()), StatusCode::kCancelled));
  first.reset();
  EXPECT_OK(second.get());
}

TEST_F(SchedulerTest, SpreadsAJobUntilItFitsOrRefusesItWithBothNumbers) {
  EXPECT_EQ(scheduler_.Reserve(JobOf(0, 100), Forever)->ranks.size(), 1);
  EXPECT_EQ(scheduler_.Reserve(JobOf(0, 150), Forever)->ranks.size(), 2);
  EXPECT_TRUE(FailsWith(scheduler_.Reserve(JobOf(0, 800), Forever), StatusCode::kResourceExhausted,
                        "needs 200 bytes on each of 4 ranks, but the limit is 100"));
}

TEST_F(SchedulerTest, ALargeJobWaitsForMemoryAndIsNotOvertaken) {
  ASSERT_OK_AND_ASSIGN(Reservation held, scheduler_.Reserve(JobOf(1, 60), Forever));
  absl::Notification waiting;
  auto large =
      std::async([&] { return scheduler_.Reserve(JobOf(4, 240), Announcing(waiting)).status(); });
  waiting.WaitForNotification();
  EXPECT_TRUE(FailsWith(scheduler_.Reserve(JobOf(1), Briefly()), StatusCode::kCancelled));
  held = {};
  EXPECT_OK(large.get());
  EXPECT_EQ(scheduler_.counts().running, 0);
  EXPECT_EQ(scheduler_.counts().queued, 0);
}

TEST_F(SchedulerTest, AnotherThreadMayAskWhoStillWaits) {
  ASSERT_OK_AND_ASSIGN(const Reservation held, scheduler_.Reserve(JobOf(4, 400), Forever));
  ASSERT_OK_AND_ASSIGN(const Lease turn, TakeTurn(held, Forever));
  // Each learns that it is cancelled only from being asked on this thread.
  std::array<bool, 2> asked = {};
  const auto cancelled = [&, own = std::this_thread::get_id()](int index) {
    if (std::this_thread::get_id() == own) asked[index] = true;
    return asked[index] ? absl::CancelledError("gave up") : absl::OkStatus();
  };
  std::array waits = {
      std::async(
          std::launch::async,
          [&] { return scheduler_.Reserve(JobOf(1), std::bind_front(cancelled, 0)).status(); }),
      std::async(std::launch::async,
                 [&] { return TakeTurn(held, std::bind_front(cancelled, 1)).status(); })};
  for (; !asked[0] || !asked[1]; std::this_thread::yield()) {
    scheduler_.WakeCancelled();
    turns_.WakeCancelled();
  }
  for (auto& wait : waits) EXPECT_TRUE(FailsWith(wait.get(), StatusCode::kCancelled));
}

TEST_F(SchedulerTest, AJobThatWaitsForMissingRanksHoldsUpNoOther) {
  SetRanks(3);
  absl::Notification waiting;
  auto wide =
      std::async([&] { return scheduler_.Reserve(JobOf(4), Announcing(waiting)).status(); });
  waiting.WaitForNotification();
  EXPECT_OK(scheduler_.Reserve(JobOf(3), Briefly()));
  SetRanks(4);
  EXPECT_OK(wide.get());
}

TEST_F(SchedulerTest, AJobThatFitsOnlyOnAllRanksWaitsForThoseThatAreDown) {
  SetRanks(3, /*whole=*/false);
  absl::Notification waiting;
  auto large =
      std::async([&] { return scheduler_.Reserve(JobOf(0, 400), Announcing(waiting)).status(); });
  waiting.WaitForNotification();
  SetRanks(4);
  EXPECT_OK(large.get());

  Scheduler impatient({.outage = -absl::InfiniteDuration()});
  SetRanks(3, /*whole=*/false);
  impatient.SetEpoch(scheduler_.epoch());
  EXPECT_TRUE(FailsWith(impatient.Reserve(JobOf(0, 400), Forever), StatusCode::kResourceExhausted));
}

TEST_F(SchedulerTest, OnlyJobsThatKeepTheirSlotsFillARanksLine) {
  SetRanks(1);
  std::vector<Reservation> jobs(SchedulerOptions().slots_per_rank);
  for (Reservation& job : jobs) {
    ASSERT_OK_AND_ASSIGN(job, scheduler_.Reserve(JobOf(1), Briefly()));
  }
  EXPECT_TRUE(FailsWith(scheduler_.Reserve(JobOf(1), Briefly()), StatusCode::kCancelled));
  jobs[0].slot.reset();
  EXPECT_OK(scheduler_.Reserve(JobOf(1), Briefly()));
}

TEST_F(SchedulerTest, ShortCallsOvertakeUnlessTheyWouldKeepTheNextJobFromItsMemory) {
  SetRanks(1);
  std::vector<Reservation> jobs(SchedulerOptions().slots_per_rank);
  for (Reservation& job : jobs) {
    ASSERT_OK_AND_ASSIGN(job, scheduler_.Reserve(JobOf(1), Briefly()));
  }
  absl::Notification waiting;
  auto large =
      std::async([&] { return scheduler_.Reserve(JobOf(1, 70), Announcing(waiting)).status(); });
  waiting.WaitForNotification();
  Job batch = JobOf(0, 20);
  batch.short_calls = true;
  const auto first = scheduler_.Reserve(batch, Briefly());
  EXPECT_OK(first);
  EXPECT_TRUE(FailsWith(scheduler_.Reserve(batch, Briefly()), StatusCode::kCancelled));
  jobs.clear();
  EXPECT_OK(large.get());
}

TEST_F(SchedulerTest, NoJobWaitsForMemoryThatAResidentKeeps) {
  constexpr int64_t kUnit = 1 << 14;  // More than a context's alignment takes.
  SetRanks(2, /*whole=*/true, 100 * kUnit);
  const auto resident = [](int64_t units) -> const Job& {
    constexpr int64_t kBytesPerToken = 32;
    Job& job = JobOf(2, units * kUnit / kBytesPerToken);
    job.kind = Job::Kind::kHoldContext;
    job.context_tokens = job.spec->kv_lengths[0];
    return job;
  };
  EXPECT_TRUE(
      FailsWith(scheduler_.Reserve(resident(180), Forever), StatusCode::kResourceExhausted));
  ASSERT_OK_AND_ASSIGN(Reservation kept, scheduler_.Reserve(resident(120), Briefly()));
  EXPECT_EQ(scheduler_.counts().running, 0);
  EXPECT_TRUE(
      FailsWith(scheduler_.Reserve(JobOf(1, 60 * kUnit), Forever), StatusCode::kResourceExhausted));
  ASSERT_OK_AND_ASSIGN(Reservation spread, scheduler_.Reserve(JobOf(0, 60 * kUnit), Briefly()));
  EXPECT_EQ(spread.ranks.size(), 2);

  // This job fits when it arrives, but not once the resident before it has its turn.
  absl::Notification first_waits, second_waits;
  auto first =
      std::async([&] { return scheduler_.Reserve(resident(40), Announcing(first_waits)); });
  first_waits.WaitForNotification();
  auto second = std::async(
      [&] { return scheduler_.Reserve(JobOf(1, 30 * kUnit), Announcing(second_waits)); });
  second_waits.WaitForNotification();
  spread = {};
  EXPECT_TRUE(FailsWith(second.get(), StatusCode::kResourceExhausted));
  EXPECT_OK(first.get());

  kept = {};
  EXPECT_OK(scheduler_.Reserve(JobOf(1, 100 * kUnit), Briefly()));
}

TEST_F(SchedulerTest, MemoryThatARankHasYetToFreeDelaysAJobAndRefusesNone) {
  ASSERT_OK_AND_ASSIGN(Reservation cancelled, scheduler_.Reserve(JobOf(4, 400), Forever));
  Lease on_ranks = cancelled.memory;
  cancelled = {};
  EXPECT_EQ(scheduler_.counts().running, 0);
  EXPECT_TRUE(FailsWith(scheduler_.Reserve(JobOf(1), Briefly()), StatusCode::kCancelled));
  on_ranks.reset();
  EXPECT_OK(scheduler_.Reserve(JobOf(4, 400), Briefly()));
}

TEST(Scheduler, ACallsOtherThreadsCountAgainstTheLimitButLeaveHalfOfIt) {
  Scheduler scheduler({.max_calls = 4});
  std::vector<Lease> places = {*scheduler.Enter(), scheduler.EnterIfSpare()};
  EXPECT_EQ(scheduler.counts().calls, 2);
  EXPECT_EQ(scheduler.EnterIfSpare(), nullptr);
  while (places.size() < 4) places.push_back(*scheduler.Enter());
  EXPECT_TRUE(FailsWith(scheduler.Enter(), StatusCode::kResourceExhausted));
}

TEST_F(SchedulerTest, ANewEpochForgetsTheRingsOfTheLast) {
  ASSERT_OK_AND_ASSIGN(Reservation old, scheduler_.Reserve(JobOf(4, 400), Forever));
  std::exchange(end_, {}).request_stop();
  SetRanks(4);
  ASSERT_OK_AND_ASSIGN(const Reservation current, scheduler_.Reserve(JobOf(4, 400), Briefly()));
  old = {};
  EXPECT_TRUE(FailsWith(scheduler_.Reserve(JobOf(1), Briefly()), StatusCode::kCancelled));
}

TEST_F(SchedulerTest, AJobOnOneRankKeepsItsMemoryUntilThatRankIsLost) {
  ASSERT_OK_AND_ASSIGN(const Reservation old, scheduler_.Reserve(JobOf(1, 100), Forever));
  std::exchange(end_, {}).request_stop();
  SetRanks(4);
  EXPECT_EQ(scheduler_.counts().running, 1);
  EXPECT_TRUE(FailsWith(scheduler_.Reserve(JobOf(4, 400), Briefly()), StatusCode::kCancelled));
  std::exchange(departures_[0], {}).request_stop();
  SetRanks(4);
  EXPECT_EQ(scheduler_.counts().running, 0);
  EXPECT_OK(scheduler_.Reserve(JobOf(4, 400), Briefly()));
}

TEST_F(SchedulerTest, AnotherClientsJobPassesOneClientsBacklog) {
  SetRanks(1);
  ASSERT_OK_AND_ASSIGN(Reservation running, scheduler_.Reserve(JobOf(1, 100), Forever));
  std::vector<std::future<absl::StatusOr<Reservation>>> jobs;
  for (const char* client : {"greedy", "greedy", "greedy", "other"}) {
    jobs.push_back(Queue(JobOf(1, 100), client));
  }
  running = {};
  // Each has all the memory until it is destroyed, so any other order would hang.
  for (const int index : {0, 3, 1, 2}) EXPECT_OK(jobs[index].get());
}

TEST_F(SchedulerTest, OneClientsLongJobsLeaveASlotForAnotherButNotTheNextJobsMemory) {
  SetRanks(1);
  const auto reserve = [&](const char* client, int64_t bytes) {
    return scheduler_.Reserve(JobOf(1, bytes), Briefly(), std::make_shared<Requester>(client));
  };
  std::vector<Reservation> jobs(SchedulerOptions().slots_per_rank);
  for (Reservation& job : jobs) {
    ASSERT_OK_AND_ASSIGN(job, reserve("greedy", 1));
  }
  auto next = Queue(JobOf(1, 70), "greedy");
  const auto first = reserve("a", 20);
  EXPECT_OK(first);
  EXPECT_TRUE(FailsWith(reserve("a", 1), StatusCode::kCancelled));
  EXPECT_TRUE(FailsWith(reserve("b", 20), StatusCode::kCancelled));
  EXPECT_OK(reserve("b", 10));
  jobs.clear();
  EXPECT_OK(next.get());
}

TEST_F(SchedulerTest, AStalledClientLosesItsSlots) {
  SetRanks(1);
  const auto reader = std::make_shared<Requester>("reader");
  std::vector<Reservation> jobs(SchedulerOptions().slots_per_rank);
  for (Reservation& job : jobs) {
    ASSERT_OK_AND_ASSIGN(job, scheduler_.Reserve(JobOf(1), Forever, reader));
  }
  ASSERT_OK_AND_ASSIGN(
      const Reservation first,
      scheduler_.Reserve(JobOf(1), Briefly(), std::make_shared<Requester>("other")));
  auto other = Queue(JobOf(1), "other");
  reader->BeginWait(now_);
  scheduler_.Tick(now_ + absl::Milliseconds(10));
  EXPECT_EQ(scheduler_.counts().queued, 1);
  scheduler_.Tick(now_ + absl::Minutes(1));
  EXPECT_OK(other.get());
  EXPECT_OK(reader->eviction());
}

TEST_F(SchedulerTest, AStalledClientIsEvictedOnlyIfAnotherWaitsForItsMemory) {
  SetRanks(1);
  const auto quiet = std::make_shared<Requester>("quiet");
  ASSERT_OK_AND_ASSIGN(Reservation held, scheduler_.Reserve(JobOf(1, 100), Forever, quiet));
  quiet->BeginWait(now_);
  auto own = Queue(JobOf(1), "quiet");
  scheduler_.Tick(now_ + 10 * kPatience);
  auto other = Queue(JobOf(1), "other");
  scheduler_.Tick(now_ + kPatience / 2);
  EXPECT_OK(quiet->eviction());
  scheduler_.Tick(now_ + kPatience);
  EXPECT_TRUE(FailsWith(quiet->eviction(), StatusCode::kUnavailable, "neither sent nor read"));
  held = {};
  EXPECT_OK(own.get());
  EXPECT_OK(other.get());
}

TEST_F(SchedulerTest, RefusesCallsWhenFullOrDraining) {
  ASSERT_OK_AND_ASSIGN(const Lease first, scheduler_.Enter());
  ASSERT_OK_AND_ASSIGN(Lease second, scheduler_.Enter());
  EXPECT_TRUE(FailsWith(scheduler_.Enter(), StatusCode::kResourceExhausted, "2 calls"));
  second.reset();
  EXPECT_OK(scheduler_.Enter());
  scheduler_.Drain();
  EXPECT_TRUE(FailsWith(scheduler_.Enter(), StatusCode::kUnavailable));
}

// For ThreadSanitizer too: only its turn guards a rank's count.
TEST_F(SchedulerTest, TurnsExcludeEachOtherWhileCallersGiveUpAndEpochsChange) {
  std::array<int, 4> counted = {};
  const auto call = [&](int caller) {
    std::array<int, 4> own = {};
    for (int job = 0; job < 200; ++job) {
      if (caller == 0 && job % 10 == 0) SetRanks(4);
      const CancelCheck cancelled = job % 5 == 0 ? Briefly() : Forever;
      const absl::StatusOr<Lease> place = scheduler_.Enter();
      const auto reservation = scheduler_.Reserve(JobOf(1 + (caller + job) % 4, 60), cancelled);
      if (!reservation.ok()) continue;
      const absl::StatusOr<Lease> turn = TakeTurn(*reservation, cancelled);
      if (!turn.ok()) continue;
      for (const int rank : reservation->ranks) {
        const int before = counted[rank];
        std::this_thread::yield();
        counted[rank] = before + 1;
        ++own[rank];
      }
    }
    return own;
  };
  std::array<std::future<std::array<int, 4>>, 6> callers;
  for (int i = 0; i < std::ssize(callers); ++i)
    callers[i] = std::async(std::launch::async, call, i);
  std::array<int, 4> expected = {};
  for (auto& caller : callers) {
    std::ranges::transform(expected, caller.get(), expected.begin(), std::plus());
  }
  EXPECT_EQ(counted, expected);
  const Scheduler::Counts counts = scheduler_.counts();
  EXPECT_THAT((std::array{counts.calls, counts.queued, counts.running}), ElementsAre(0, 0, 0));
}

TEST(Scheduler, GivesUpWhenNoRankComesBack) {
  Scheduler scheduler({.outage = absl::ZeroDuration()});
  EXPECT_TRUE(FailsWith(scheduler.Reserve(JobOf(0), Forever), StatusCode::kUnavailable, "no rank"));
}

}  // namespace
}  // namespace ringattn::coordinator
