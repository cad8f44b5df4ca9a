// Long jobs, stalled clients and changes of membership, as the other clients see them.
#include <csignal>
#include <future>
#include <list>

#include "tests/service/calls.h"
#include "tests/service/raw_calls.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

using absl::StatusCode;

// An Attend that would take many minutes, from when it computes until it is destroyed.
class EndlessJob {
 public:
  EndlessJob(const Service& service, const std::vector<int>& ranks, v1::Strategy strategy = {})
      : call_({.heads = 4, .head_size = 1, .lengths = {300'000}}, 0) {
    call_.header.mutable_execution()->set_strategy(strategy);
    call_.header.mutable_plugin_config()->mutable_cp_group()->Add(ranks.begin(), ranks.end());
    const double before = service.Status().queued_seconds();
    result_ = std::async(std::launch::async, [this, client = service.client()] {
      return call_.Run(client, {.stop = stop_.get_token()}).status();
    });
    // The estimate falls only while it computes.
    double most = before;
    EXPECT_TRUE(Eventually([&] {
      const double now = service.Status().queued_seconds();
      most = std::max(most, now);
      return before < now && now < most;
    }));
  }

  ~EndlessJob() {
    EXPECT_EQ(result_.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
    stop_.request_stop();
    EXPECT_TRUE(FailsWith(result_.get(), StatusCode::kCancelled));
  }

 private:
  AttendCall call_;
  std::stop_source stop_;
  std::future<absl::Status> result_;
};

ServiceOptions OneThreadEach(int ranks) { return {.ranks = ranks, .worker = {"--threads", "1"}}; }

void ExpectShortCallsPass(const Service& service) {
  const EncodeCall encode({}, {16}, 0, v1::POOLING_MEAN);
  EXPECT_TRUE(encode.IsRight(encode.Run(service.client())));
  const AttendCall attend({.heads = 2, .head_size = 8, .lengths = {90}}, 1);
  EXPECT_TRUE(attend.IsRight(attend.Run(service.client())));
}

TEST(Slices, ALongAttendCanBePassedAndStopped) {
  Service service(OneThreadEach(2));
  ASSERT_TRUE(service.Start());
  const int64_t idle = service.MemoryUsed();
  const std::string epoch = service.Status().epoch();
  const AttendCall ring({.heads = 2, .head_size = 8, .lengths = {90}}, 2);
  for (const v1::Strategy strategy : {v1::STRATEGY_RING, v1::STRATEGY_ULYSSES}) {
    {
      const EndlessJob job(service, {0, 1}, strategy);
      ExpectShortCallsPass(service);
    }
    EXPECT_TRUE(ring.IsRight(ring.Run(service.client())));
  }
  {
    const EndlessJob job(service, {1});
    EXPECT_TRUE(ring.IsRight(ring.Run(service.client())));
  }
  EXPECT_TRUE(service.IsIdle(idle));
  EXPECT_EQ(service.Status().epoch(), epoch);
}

TEST(Slices, AJobOnOneRankOutlivesTheDeathAndReturnOfAnother) {
  Service service(OneThreadEach(2));
  ASSERT_TRUE(service.Start());
  const EndlessJob job(service, {0});
  service.worker(1).Signal(SIGKILL);
  ASSERT_TRUE(service.HasRanks(1));
  ExpectShortCallsPass(service);
  service.StartWorker(1);
  const EncodeCall ring({}, {50}, 2);
  EXPECT_TRUE(ring.IsRight(ring.Run(service.client())));
  EXPECT_THAT(service.coordinator().Log(), testing::Not(testing::HasSubstr("interrupted")));
}

TEST(Shares, ALostContextsMemoryIsFreeOnTheRanksThatSurvive) {
  Service service({.ranks = 2, .worker = {"--memory-budget", "15000000"}});
  ASSERT_TRUE(service.Start());
  v1::CreateContextRequest create;  // Of 10 MB on each rank.
  create.set_dtype(v1::DTYPE_F32);
  create.set_kv_heads(1);
  create.set_head_size(64);
  create.set_max_tokens(40'000);
  create.set_cp_size(2);
  ASSERT_OK(service.client().CreateContext(create));
  service.worker(1).Signal(SIGKILL);
  ASSERT_TRUE(service.HasRanks(1));
  service.StartWorker(1);
  EXPECT_OK(service.client().CreateContext(create, {.timeout = kLongEnough}));
}

TEST(Shares, AClientThatGoesQuietGivesUpMemoryThatAnotherNeeds) {
  Service service({.ranks = 1, .worker = {"--memory-budget", "15000000"}});
  ASSERT_TRUE(service.Start());
  // Its four tensors take 8 MB.
  const AttendCall large(
      {.dtype = DType::kF32, .heads = 1, .head_size = 64, .lengths = std::vector<int64_t>(400, 20)},
      1);
  std::list<RawCall> quiet;
  while (quiet.size() < 2) quiet.emplace_back(service.address(), kAttend).SendHeader(large.header);
  ASSERT_TRUE(Eventually([&] { return service.Status().queued_jobs() == 1; }));
  EXPECT_TRUE(large.IsRight(large.Run(service.client())));
  for (RawCall& call : quiet) {
    EXPECT_TRUE(FailsWith(call.Finish(), StatusCode::kUnavailable, "neither sent nor read"));
  }
}

TEST(Shares, EmptyStreamsDoNotFillTheQueue) {
  Service service({.ranks = 1, .coordinator = {"--max-calls", "4", "--client-timeout", "600"}});
  ASSERT_TRUE(service.Start());
  std::list<RawCall> empty;
  const EncodeCall call({}, {16}, 0, v1::POOLING_MEAN);
  // Until the queue is full.
  ASSERT_TRUE(Eventually([&] {
    empty.emplace_back(service.address(), kEncode);
    return absl::IsResourceExhausted(call.Run(service.client()).status());
  }));
  EXPECT_TRUE(Eventually([&] { return call.IsRight(call.Run(service.client())); }));
}

TEST(Shares, AnUnknownPriorityIsRefused) {
  Service service({.ranks = 1});
  ASSERT_TRUE(service.Start());
  EncodeCall call({}, {16}, 0);
  call.request.mutable_execution()->set_priority(v1::PRIORITY_LOW);
  EXPECT_TRUE(call.IsRight(call.Run(service.client())));
  // Its field number, and then 9.
  ASSERT_TRUE(call.request.mutable_execution()->ParseFromString("\x28\x09"));
  EXPECT_TRUE(FailsWith(call.Run(service.client()), StatusCode::kInvalidArgument, "priority is 9"));
}

}  // namespace
}  // namespace ringattn::test
