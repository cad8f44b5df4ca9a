#include "tests/service/faults.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <random>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "tests/service/calls.h"

namespace ringattn::test {
namespace {

constexpr char kInterrupted[] = "interrupted on ranks ";

// Whether `log` tells of a job that was on `rank` and others at `time`, and was interrupted. The
// line is "TIME coordinator: job ID: interrupted on ranks 0,1,2 after 12 ms: CAUSE".
bool HitAJob(const std::string& log, int rank, absl::Time time) {
  const std::vector<std::string> lines = absl::StrSplit(log, '\n');
  return std::ranges::any_of(lines, [&](const std::string& line) {
    const std::vector<std::string> words = absl::StrSplit(line, ' ');
    if (!absl::StrContains(line, kInterrupted) || words.size() < 11) return false;
    const std::vector<std::string> ranks = absl::StrSplit(words[7], ',');
    absl::Time ended;
    return absl::ParseTime(absl::RFC3339_full, words[0], &ended, nullptr) &&
           ended - absl::Milliseconds(std::stoll(words[9])) <= time && ranks.size() > 1 &&
           std::ranges::count(ranks, absl::StrCat(rank)) > 0;
  });
}

class FaultTest {
 public:
  FaultTest(const ServiceOptions& options, double tolerance)
      : service_(options), tolerance_(tolerance) {}

  void Run(int rounds) {
    ASSERT_TRUE(service_.Start());
    ASSERT_TRUE(RunsOn(ranks()));
    const TinyBert& model = service_.options().model;
    const EncodeCall wide = EncodeCall(model, {300, 41, 177}, /*cp_size=*/3).Times(4);
    const EncodeCall narrow(model, {250, 99}, /*cp_size=*/2);
    const EncodeCall pooled(model, {30, 7}, /*cp_size=*/0, v1::POOLING_MEAN);
    const AttendCall attend({.heads = 2, .head_size = 32, .lengths = {150}, .causal = true}, 3);
    const auto encodes = [&](const EncodeCall& call, const client::Client& client) {
      return call.IsRight(call.Run(client), tolerance_);
    };
    {
      const std::jthread first = Load([&](auto& client) { return encodes(wide, client); });
      const std::jthread second = Load([&](auto& client) {
        const testing::AssertionResult right = encodes(narrow, client);
        return right ? encodes(pooled, client) : right;
      });
      const std::jthread third =
          Load([&](auto& client) { return attend.IsRight(attend.Run(client)); });
      for (int round = 0; round < rounds && !testing::Test::HasFailure(); ++round) {
        SCOPED_TRACE(absl::StrCat("round ", round));
        // A call makes only so many attempts, so each must end before the next fault.
        finished_loads_ = 0;
        ASSERT_TRUE(Eventually([&] { return finished_loads_ == (1 << loads_) - 1; }));
        RunRound();
      }
    }
    std::cout << rounds << " faults: " << rounds - stops_ << " kills and " << stops_ << " stops. "
              << hits_ << " hit a job on several ranks, and " << wakes_
              << " stopped ranks woke during a later job. " << calls_ << " calls were right.\n";
    EXPECT_GE(2 * hits_, rounds);
    EXPECT_GE(2 * wakes_, stops_);
  }

 private:
  int ranks() const { return service_.options().ranks; }

  std::jthread Load(const std::function<testing::AssertionResult(const client::Client&)>& call) {
    return std::jthread([this, call, bit = 1 << loads_++](const std::stop_token& stop) {
      for (const client::Client client = service_.client(); !stop.stop_requested(); ++calls_) {
        ASSERT_TRUE(call(client));
        finished_loads_ |= bit;
      }
    });
  }

  // The job waits until so many ranks are connected.
  testing::AssertionResult RunsOn(int cp_size) {
    const EncodeCall call(service_.options().model, {20}, cp_size);
    return call.IsRight(call.Run(service_.client()), tolerance_);
  }

  std::string LogSince(size_t start) { return service_.coordinator().Log().substr(start); }

  void RunRound() {
    const int rank = static_cast<int>(random_() % ranks());
    const bool killing = random_() % 2 == 0;
    absl::SleepFor(absl::Milliseconds(random_() % 100));
    const size_t start = LogSince(0).size();
    service_.worker(rank).Signal(killing ? SIGKILL : SIGSTOP);
    const absl::Time struck = absl::Now();
    ASSERT_TRUE(service_.HasRanks(ranks() - 1));
    if (killing) {
      // As a supervisor would, often while the survivors are still connecting.
      if (random_() % 4 == 0) {
        ASSERT_TRUE(RunsOn(ranks() - 1));
      }
      service_.StartWorker(rank);
    } else {
      ASSERT_TRUE(RunsOn(ranks() - 1));
      Wake(rank);
    }
    ASSERT_TRUE(RunsOn(ranks()));
    hits_ += HitAJob(LogSince(start), rank, struck);
  }

  // It still holds tasks and a transport of its old epoch, and must disturb no job with them.
  void Wake(int rank) {
    ASSERT_TRUE(Eventually([&] { return service_.Status().running_jobs() > 0; }));
    const size_t start = LogSince(0).size();
    service_.worker(rank).Signal(SIGCONT);
    ++stops_;
    wakes_ += service_.Status().running_jobs() > 0;
    ASSERT_TRUE(RunsOn(ranks()));
    const std::string log = LogSince(start);
    // On a busy host, another rank may really stall.
    EXPECT_TRUE(!absl::StrContains(log, kInterrupted) || absl::StrContains(log, "stalled")) << log;
  }

  Service service_;
  const double tolerance_;
  std::mt19937 random_{5};
  std::atomic<int> calls_ = 0;
  int loads_ = 0;
  std::atomic<int> finished_loads_ = 0;  // A bit for each that has finished a call.
  int stops_ = 0;
  int hits_ = 0;
  int wakes_ = 0;
};

}  // namespace

void RunFaultRounds(ServiceOptions options, int rounds, double tolerance) {
  if (const char* asked = std::getenv("RINGATTN_FAULT_ROUNDS")) {
    ASSERT_TRUE(absl::SimpleAtoi(asked, &rounds));
  }
  options.coordinator = {"--heartbeat-timeout", "1.5"};
  FaultTest(options, tolerance).Run(rounds);
}

void BreakDevices(ServiceOptions options) {
  options.ranks = 2;
  options.worker_program = "breakable_worker";
  Service service(options);
  ASSERT_TRUE(service.Start());
  const auto break_device = [&](int rank) {
    service.worker(rank).Signal(SIGUSR1);
    return Eventually([&] {
      return absl::StrContains(service.worker(rank).Log(), "broke the device: INTERNAL");
    });
  };
  const auto expect_exit = [&](int rank) {
    EXPECT_EQ(service.worker(rank).Wait(), 1);
    EXPECT_TRUE(absl::StrContains(service.worker(rank).Log(), "error: the device has failed: "));
  };
  const AttentionSpec spec = {.heads = 2, .head_size = 32, .lengths = {150}};
  const AttendCall narrow(spec, 1), wide(spec, 2);

  ASSERT_TRUE(break_device(0));  // An idle service places a job there.
  EXPECT_TRUE(narrow.IsRight(narrow.Run(service.client())));
  expect_exit(0);
  service.StartWorker(0);
  EXPECT_TRUE(wide.IsRight(wide.Run(service.client())));

  ASSERT_TRUE(break_device(1));
  service.worker(0).Signal(SIGKILL);
  expect_exit(1);
}

}  // namespace ringattn::test
