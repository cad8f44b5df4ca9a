// The register of resident contexts, with a clock that the tests set.
#include "coordinator/scheduling/contexts.h"

#include "absl/time/clock.h"
#include "tests/support/status_matchers.h"

namespace ringattn::coordinator {
namespace {

using absl::StatusCode;
using test::FailsWith;
using Access = Contexts::Access;

constexpr absl::Duration kIdle = absl::Hours(1);

absl::Status GiveUp() { return absl::CancelledError("gave up"); }

struct FakeShards final : ContextShards {
  const internal::ValidSpec& shape() const override { return *spec; }
  const std::vector<int>& ranks() const override { return members; }
  bool intact() const override { return whole; }

  absl::StatusOr<internal::ValidSpec> spec;
  std::vector<int> members;
  bool whole = true;
};

class ContextsTest : public testing::Test {
 protected:
  absl::StatusOr<std::string> Create() {
    auto shards = std::make_shared<FakeShards>();
    const absl::StatusOr<ContextUse> use =
        contexts_.Create("ann", kIdle, [&](const std::string&) { return shards; });
    if (!use.ok()) return use.status();
    shards_ = shards;
    return use->id;
  }

  absl::StatusOr<ContextUse> Use(const std::string& id, Access access = Access::kRead) {
    return contexts_.Use(id, "ann", access, GiveUp);
  }

  Contexts contexts_{{.count = 1}};
  std::weak_ptr<FakeShards> shards_;
};

TEST_F(ContextsTest, OneExpiresOnlyWhileUnusedAndThenMakesRoom) {
  ASSERT_OK_AND_ASSIGN(const std::string id, Create());
  EXPECT_TRUE(FailsWith(Create(), StatusCode::kResourceExhausted));
  contexts_.Tick(absl::Now() + kIdle / 2);
  ASSERT_OK_AND_ASSIGN(ContextUse use, Use(id));
  contexts_.Tick(absl::Now() + 2 * kIdle);
  use = {};
  EXPECT_OK(Use(id));

  contexts_.Tick(absl::Now() + 2 * kIdle);
  EXPECT_TRUE(shards_.expired());
  EXPECT_TRUE(FailsWith(Use(id), StatusCode::kNotFound));
  EXPECT_OK(Create());
}

TEST(Contexts, AClientWithNoneDisplacesTheStalestOfTheClientWithMost) {
  Contexts contexts({.count = 3});
  const auto create = [&](size_t client, const absl::Status& failure = absl::OkStatus()) {
    const auto hold = [&](const auto&) -> absl::StatusOr<std::shared_ptr<const ContextShards>> {
      if (!failure.ok()) return failure;
      return std::make_shared<FakeShards>();
    };
    return contexts.Create("", kIdle, hold, client);
  };
  ASSERT_OK_AND_ASSIGN(const ContextUse busy, create(1));
  const std::string stale = create(1)->id;
  const std::string fresh = create(1)->id;
  EXPECT_TRUE(FailsWith(create(1), StatusCode::kResourceExhausted));
  EXPECT_TRUE(FailsWith(create(2, GiveUp()), StatusCode::kCancelled));
  EXPECT_EQ(contexts.count(), 3);

  EXPECT_OK(create(2));
  EXPECT_TRUE(FailsWith(contexts.Use(stale, "", Access::kRead, GiveUp), StatusCode::kDataLoss,
                        "more than its share"));
  EXPECT_TRUE(FailsWith(create(2), StatusCode::kResourceExhausted));
  for (const std::string& id : {busy.id, fresh}) {
    EXPECT_OK(contexts.Use(id, "", Access::kRead, GiveUp));
  }
}

TEST_F(ContextsTest, OneThatAnAppendHasSpoiltIsNeverReadAgain) {
  ASSERT_OK_AND_ASSIGN(const std::string id, Create());
  contexts_.Spoil(*Use(id, Access::kWrite));
  EXPECT_TRUE(shards_.expired());
  EXPECT_TRUE(FailsWith(Use(id), StatusCode::kDataLoss, "an append failed"));
}

TEST_F(ContextsTest, ReadersShareAndAWriterIsAlone) {
  ASSERT_OK_AND_ASSIGN(const std::string id, Create());
  ASSERT_OK_AND_ASSIGN(ContextUse use, Use(id));
  EXPECT_TRUE(FailsWith(Use(id, Access::kWrite), StatusCode::kCancelled));
  EXPECT_OK(Use(id));
  use = {};
  ASSERT_OK_AND_ASSIGN(use, Use(id, Access::kWrite));
  EXPECT_TRUE(FailsWith(Use(id), StatusCode::kCancelled));
  EXPECT_TRUE(FailsWith(Use(id, Access::kWrite), StatusCode::kCancelled));
}

TEST_F(ContextsTest, ADroppedOneKeepsItsMemoryForTheCallsThatUseIt) {
  ASSERT_OK_AND_ASSIGN(const std::string id, Create());
  ASSERT_OK_AND_ASSIGN(ContextUse use, Use(id));
  EXPECT_TRUE(FailsWith(contexts_.Drop(id, "bob"), StatusCode::kNotFound));
  EXPECT_OK(contexts_.Drop(id, "ann"));
  EXPECT_FALSE(shards_.expired());
  use = {};
  EXPECT_TRUE(shards_.expired());
}

TEST_F(ContextsTest, ALostOneIsFreedButStillSaysWhy) {
  ASSERT_OK_AND_ASSIGN(const std::string id, Create());
  shards_.lock()->whole = false;
  EXPECT_TRUE(FailsWith(Use(id), StatusCode::kDataLoss));
  contexts_.Tick(absl::Now());
  EXPECT_TRUE(shards_.expired());
  EXPECT_TRUE(FailsWith(Use(id), StatusCode::kDataLoss));
  EXPECT_OK(Create());
}

}  // namespace
}  // namespace ringattn::coordinator
