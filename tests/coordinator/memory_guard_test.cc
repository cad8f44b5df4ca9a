// Which calls end when the coordinator is past its memory limit, with a fake clock and measure.
#include "coordinator/server/memory_guard.h"

#include <map>
#include <utility>
#include <vector>

#include "tests/support/status_matchers.h"

namespace ringattn::coordinator {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class MemoryGuardTest : public testing::Test {
 protected:
  MemoryGuardTest() {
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
  MemoryGuard guard_{1600, [this] { return bytes_; }, [this] { bytes_ -= freed_; }};
  std::map<int, MemoryGuard::Entry> calls_;
  std::vector<int> ended_;
};

TEST_F(MemoryGuardTest, EndsTheNewerHalfAndNamesTheLimit) {
  EXPECT_THAT(EndedAt(1600), IsEmpty());
  EXPECT_THAT(EndedAt(1601), ElementsAre(4, 3, 2));
  EXPECT_OK(calls_.at(1).status());
  EXPECT_TRUE(test::FailsWith(calls_.at(2).status(), absl::StatusCode::kResourceExhausted,
                              "takes 1601 bytes, but --max-memory is 1600"));
}

TEST_F(MemoryGuardTest, EndsNoCallForMemoryThatIsAlreadyFree) {
  freed_ = 100;
  EXPECT_THAT(EndedAt(1700), IsEmpty());
  EXPECT_THAT(EndedAt(1701), ElementsAre(4, 3, 2));
}

TEST_F(MemoryGuardTest, WaitsForEndedCallsToLeaveUnlessMemoryGrows) {
  EXPECT_THAT(EndedAt(1700), ElementsAre(4, 3, 2));
  EXPECT_THAT(EndedAt(1799), IsEmpty());
  EXPECT_THAT(EndedAt(1800), ElementsAre(1));
  for (const int call : {1, 2, 3, 4}) calls_.erase(call);
  EXPECT_THAT(EndedAt(1700), ElementsAre(0));
}

TEST_F(MemoryGuardTest, SlowReadsGoFirstAndWholeRequestsLast) {
  calls_.at(0).BeginRead(now_ - absl::Seconds(2));
  calls_.at(1).BeginRead(now_ - absl::Seconds(2));
  calls_.at(1).EndRead();
  calls_.at(2).BeginRead(now_);
  calls_.at(3).EndInput();
  calls_.at(4).EndInput();
  for (const int call : {0, 2, 1, 4, 3}) {
    EXPECT_THAT(EndedAt(1700), ElementsAre(call));
    calls_.erase(call);
  }
  EXPECT_THAT(EndedAt(1700), IsEmpty());
}

}  // namespace
}  // namespace ringattn::coordinator
