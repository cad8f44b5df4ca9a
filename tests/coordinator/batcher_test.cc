// Which calls share a batch, and when it starts. Batches run until the test ends them.
#include "coordinator/scheduling/batcher.h"

#include <deque>
#include <future>
#include <thread>

#include "absl/synchronization/notification.h"
#include "tests/support/status_matchers.h"

namespace ringattn::coordinator {
namespace {

using testing::ElementsAre;

class BatcherTest : public testing::Test {
 protected:
  ~BatcherTest() override {
    const absl::MutexLock lock(&mutex_);
    ended_ = 1000;
  }

  // Returns once the call is queued or in a batch. Batches know it by its tokens.
  std::shared_future<absl::Status> Call(int64_t tokens, const std::string& kind = "",
                                        const CancelCheck& cancelled = absl::OkStatus) {
    calls_.emplace_back(std::async(std::launch::async, [=, this, client = client_] {
      ShortCall call = {request_, cancelled, kind, tokens, "", client};
      return batcher_.Join(call, limits_, [this](auto calls) { Run(calls); });
    }));
    while (Seen() < calls_.size()) std::this_thread::yield();
    return calls_.back();
  }

  std::vector<int64_t> Batch(size_t index) {
    while (Started() <= index) std::this_thread::yield();
    const absl::MutexLock lock(&mutex_);
    return batches_[index];
  }

  void EndOldestBatch() {
    const absl::MutexLock lock(&mutex_);
    ++ended_;
  }

  size_t Started() {
    const absl::MutexLock lock(&mutex_);
    return batches_.size();
  }

  BatchLimits limits_ = {.ranks = 1, .tokens = 100};
  size_t client_ = 0;  // Of the next call.
  Batcher batcher_;

 private:
  size_t Seen() {
    const absl::MutexLock lock(&mutex_);
    return batched_ + batcher_.queued();
  }

  void Run(std::span<ShortCall* const> calls) {
    const absl::MutexLock lock(&mutex_);
    const size_t index = batches_.size();
    batches_.emplace_back();
    for (const ShortCall* call : calls) batches_.back().push_back(call->tokens);
    batched_ += calls.size();
    const auto ended = [&] { return ended_ > index; };
    mutex_.Await(absl::Condition(&ended));
  }

  const v1::EncodeRequest request_;
  absl::Mutex mutex_;
  std::vector<std::vector<int64_t>> batches_;
  size_t batched_ = 0;
  size_t ended_ = 0;
  std::deque<std::shared_future<absl::Status>> calls_;
};

TEST_F(BatcherTest, CallsStartAloneWhileARankIsFreeAndThenShare) {
  limits_.ranks = 2;
  for (const int64_t tokens : {1, 2, 3, 4}) Call(tokens);
  EXPECT_THAT(Batch(0), ElementsAre(1));
  EXPECT_THAT(Batch(1), ElementsAre(2));
  EXPECT_EQ(batcher_.queued(), 2);
  EndOldestBatch();
  EXPECT_THAT(Batch(2), ElementsAre(3, 4));
}

TEST_F(BatcherTest, ABusyRankGetsTwoMoreBatchesOnceTheyAreWorthIt) {
  for (const int64_t tokens : {1, 20, 30}) Call(tokens);
  EXPECT_THAT(Batch(1), ElementsAre(20, 30));
  for (const int64_t tokens : {41, 42, 43}) Call(tokens);
  EXPECT_THAT(Batch(2), ElementsAre(41, 42));
  for (const int64_t tokens : {44, 45}) Call(tokens);
  EXPECT_EQ(batcher_.queued(), 3);
  EndOldestBatch();
  EXPECT_THAT(Batch(3), ElementsAre(43, 44));
}

TEST_F(BatcherTest, KindsAreKeptApartAndTheOldestGoesFirst) {
  Call(1);
  Call(2, "mean");
  Call(3, "cls");
  Call(4, "mean");
  EndOldestBatch();
  EXPECT_THAT(Batch(1), ElementsAre(2, 4));
  EndOldestBatch();
  EXPECT_THAT(Batch(2), ElementsAre(3));
}

TEST_F(BatcherTest, AnotherClientsCallIsInTheNextBatch) {
  for (const int64_t tokens : {1, 50, 50, 50, 41, 42, 43, 44}) Call(tokens);
  client_ = 1;
  Call(8);
  EndOldestBatch();
  EXPECT_THAT(Batch(3), ElementsAre(8, 41, 42));
}

TEST_F(BatcherTest, ACallThatGivesUpLeavesTheQueueToTheOthers) {
  absl::Notification cancelled;
  Call(1);
  const auto hurried = Call(2, "", [&] {
    return cancelled.HasBeenNotified() ? absl::CancelledError("gave up") : absl::OkStatus();
  });
  const auto patient = Call(3);
  cancelled.Notify();
  batcher_.WakeCancelled();
  EXPECT_TRUE(test::FailsWith(hurried.get(), absl::StatusCode::kCancelled));
  EndOldestBatch();
  EXPECT_THAT(Batch(1), ElementsAre(3));
  EndOldestBatch();
  EXPECT_OK(patient.get());
}

}  // namespace
}  // namespace ringattn::coordinator
