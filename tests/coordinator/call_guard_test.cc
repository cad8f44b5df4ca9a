// Which calls end for idleness or for the coordinator's memory, with a fake clock and measure.
#include "coordinator/server/call_guard.h"

#include <map>
#include <utility>
#include <vector>

#include "tests/support/status_matchers.h"

namespace ringattn::coordinator {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class CallGuardTest : public testing::Test {
 protected:
  CallGuardTest() {
    for (int call = 0; call < 5; ++call) {
      calls_.try_emplace(call, guard_,
                         [this, call](const absl::Status&) { ended_.push_back(call); });
    }
  }

  std::vector<int> EndedAt(int64_t bytes) {
    bytes_ = bytes;
    guard_.Tick(now_);
    return std::exchange(ended_, {});
  }

  const absl::Time now_ = absl::UnixEpoch();
  int64_t bytes_ = 0;
  int64_t freed_ = 0;  // Of `bytes_`.
  CallGuard guard_{absl::Minutes(1), 1600, [this] { return bytes_; }, [this] { bytes_ -= freed_; }};
  std::map<int, CallGuard::Entry> calls_;
  std::vector<int> ended_;
};

TEST_F(CallGuardTest, EndsTheNewerHalfAndNamesTheLimit) {
  EXPECT_THAT(EndedAt(1600), IsEmpty());
  EXPECT_THAT(EndedAt(1601), ElementsAre(4, 3, 2));
  EXPECT_OK(calls_.at(1).status());
  EXPECT_TRUE(test::FailsWith(calls_.at(2).status(), absl::StatusCode::kResourceExhausted,
                              "takes 1601 bytes, but --max-memory is 1600"));
}

TEST_F(CallGuardTest, EndsNoCallForMemoryThatIsAlreadyFree) {
  freed_ = 100;
  EXPECT_THAT(EndedAt(1700), IsEmpty());
  EXPECT_THAT(EndedAt(1701), ElementsAre(4, 3, 2));
}

TEST_F(CallGuardTest, WaitsForEndedCallsToLeaveUnlessMemoryGrows) {
  EXPECT_THAT(EndedAt(1700), ElementsAre(4, 3, 2));
  EXPECT_THAT(EndedAt(1799), IsEmpty());
  EXPECT_THAT(EndedAt(1800), ElementsAre(1));
  for (const int call : {1, 2, 3, 4}) calls_.erase(call);
  EXPECT_THAT(EndedAt(1700), ElementsAre(0));
}

TEST_F(CallGuardTest, SlowReadsGoFirstAndWholeRequestsLast) {
  calls_.at(0).BeginWait(now_ - absl::Seconds(2), /*reading=*/true);
  calls_.at(1).BeginWait(now_ - absl::Seconds(2), /*reading=*/true);
  calls_.at(1).EndWait();
  calls_.at(2).BeginWait(now_, /*reading=*/true);
  calls_.at(3).EndInput();
  calls_.at(4).EndInput();
  for (const int call : {0, 2, 1, 4, 3}) {
    EXPECT_THAT(EndedAt(1700), ElementsAre(call));
    calls_.erase(call);
  }
  EXPECT_THAT(EndedAt(1700), IsEmpty());
}

TEST_F(CallGuardTest, EndsACallThatHasWaitedTooLongForItsClientOnce) {
  calls_.at(0).BeginWait(now_ - absl::Seconds(59), /*reading=*/true);
  calls_.at(1).BeginWait(now_ - absl::Seconds(61), /*reading=*/false);
  calls_.at(2).BeginWait(now_ - absl::Seconds(61), /*reading=*/true);
  calls_.at(2).EndWait();
  EXPECT_THAT(EndedAt(0), ElementsAre(1));
  EXPECT_THAT(EndedAt(0), IsEmpty());
}

}  // namespace
}  // namespace ringattn::coordinator
