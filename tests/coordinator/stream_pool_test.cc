// The pool of streams, with the test in the workers' place.
#include "coordinator/cluster/stream_pool.h"

#include <deque>
#include <future>
#include <optional>

#include "tests/support/status_matchers.h"

namespace ringattn::coordinator {
namespace {

using absl::StatusCode;
using internal::TaskReply;
using test::FailsWith;
using testing::ElementsAre;

constexpr absl::Time kNever = absl::InfiniteFuture();

class FakeStream final : public TaskStream {
 public:
  FakeStream(StreamPool& pool, const std::string& name) {
    replies_.emplace_back().set_stream(name);
    served_ = std::async(std::launch::async, [this, take = pool.Serve(*this)] {
      while (take(Read())) {
      }
    });
  }
  ~FakeStream() override { Cancel(); }

  // Returns once the pool has passed the reply on.
  void ReplyDone() {
    const absl::MutexLock lock(&mutex_);
    replies_.emplace_back().set_done(true);
    reading_ = false;
    mutex_.Await(absl::Condition(&reading_));
  }
  void AwaitEnd() { served_.wait(); }

  bool Write(const internal::TaskCommand&) override { return true; }
  void Cancel() override {
    const absl::MutexLock lock(&mutex_);
    cancelled_ = true;
  }

 private:
  bool HasNews() const { return cancelled_ || !replies_.empty(); }

  std::optional<TaskReply> Read() {
    const absl::MutexLock lock(&mutex_);
    reading_ = replies_.empty();
    mutex_.Await(absl::Condition(this, &FakeStream::HasNews));
    if (cancelled_) return std::nullopt;
    TaskReply reply = replies_.front();
    replies_.pop_front();
    return reply;
  }

  absl::Mutex mutex_;
  std::deque<TaskReply> replies_;
  bool reading_ = false;
  bool cancelled_ = false;
  std::future<void> served_;
};

class StreamPoolTest : public testing::Test {
 protected:
  std::shared_ptr<TaskChannel> Connect() {
    auto channel = std::make_shared<TaskChannel>(std::vector{3});
    const Lease memory = std::make_shared<int>();
    memory_ = memory;
    pool_.Connect(epoch_, channel, memory);
    return channel;
  }

  std::stop_source departure_;
  std::shared_ptr<const Epoch> epoch_ =
      std::make_shared<Epoch>(Epoch{.id = "e", .departures = {{3, departure_.get_token()}}});
  std::weak_ptr<void> memory_;
  std::vector<std::string> opened_;
  StreamPool pool_{[this](int, const std::string& name) { opened_.push_back(name); }};
};

TEST_F(StreamPoolTest, OneStreamCarriesTaskAfterTask) {
  std::shared_ptr<TaskChannel> channel = Connect();
  FakeStream stream(pool_, "e/1");
  for (int task = 0; task < 3; ++task, channel = Connect()) {
    EXPECT_OK(channel->Send(0, {}, kNever));
    EXPECT_FALSE(memory_.expired());
    stream.ReplyDone();
    EXPECT_TRUE(channel->Receive(0, kNever)->done());
    EXPECT_TRUE(memory_.expired());
    channel->Fail(absl::CancelledError("too late to touch the stream"));
  }
  EXPECT_THAT(opened_, ElementsAre("e/1"));
  Connect();
  EXPECT_THAT(opened_, ElementsAre("e/1", "e/2"));
}

TEST_F(StreamPoolTest, ACancelledTaskKeepsItsMemoryUntilItsRankHasFreedIt) {
  const std::shared_ptr<TaskChannel> channel = Connect();
  FakeStream stream(pool_, "e/1");
  EXPECT_OK(channel->Send(0, {}, kNever));
  channel->Fail(absl::CancelledError("the client left"));
  stream.AwaitEnd();
  EXPECT_FALSE(memory_.expired());
  pool_.Closed("e/1");
  EXPECT_TRUE(memory_.expired());
}

TEST_F(StreamPoolTest, AStreamThatCannotBeOpenedFailsItsTaskAtOnce) {
  const std::shared_ptr<TaskChannel> channel = Connect();
  pool_.Closed("e/1");
  EXPECT_TRUE(FailsWith(channel->Send(0, {}, kNever), StatusCode::kUnavailable, "rank 3"));
}

TEST_F(StreamPoolTest, AStreamOutlivesItsEpochButNotItsRank) {
  std::shared_ptr<TaskChannel> channel = Connect();
  FakeStream stream(pool_, "e/1");
  for (int epoch = 0; epoch < 2; ++epoch) {
    if (epoch > 0) channel = Connect();
    EXPECT_OK(channel->Send(0, {}, kNever));
    stream.ReplyDone();
    epoch_ = std::make_shared<Epoch>(*epoch_);
  }
  departure_.request_stop();
  epoch_ = std::make_shared<Epoch>(Epoch{.id = "f"});
  Connect();
  stream.AwaitEnd();
  EXPECT_THAT(opened_, ElementsAre("e/1", "f/2"));
}

}  // namespace
}  // namespace ringattn::coordinator
