#include <cmath>

#include "kernels/encoder/fp8.h"
#include "tests/encoder/harness.h"
#include "tests/encoder/op_checks.h"
#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

using absl::StatusCode;
using encoder::Pooling;
using internal::TokenOrder;

constexpr DType kTypes[] = {DType::kF32, DType::kF16, DType::kBF16};
constexpr Pooling kPoolings[] = {Pooling::kCls, Pooling::kMean,         Pooling::kLast,
                                 Pooling::kMax, Pooling::kWeightedMean, Pooling::kSqrtMean};

TEST(EncoderOpsTest, MatchFloat64) {
  for (const DType dtype : kTypes) {
    ExpectOpsMatchReference(DeviceKind::kCpu, dtype, /*rows=*/517, /*width=*/37);
    ExpectOpsMatchReference(DeviceKind::kCpu, dtype, /*rows=*/1, /*width=*/384);
  }
  ExpectOpsMatchReference(DeviceKind::kCpu, DType::kF32, /*rows=*/7, /*width=*/53,
                          /*batch_invariant=*/true);
}

TEST(Fp8Test, RoundsToTheNearestAndTiesToEven) {
  const auto code_of = [](float value) {
    uint8_t code = 0;
    kernels::ToFp8({&value, 1}, 1, &code);
    return int{code};
  };
  EXPECT_EQ(kernels::FromFp8(0x01), 0x1p-9F);
  EXPECT_EQ(kernels::FromFp8(0xB8), -1);
  EXPECT_EQ(kernels::FromFp8(0x7E), 448);
  for (int code = 0; code < 0x7E; ++code) {
    const float tie = (kernels::FromFp8(code) + kernels::FromFp8(code + 1)) / 2;
    EXPECT_EQ(code_of(std::nextafter(tie, 0.0F)), code);
    EXPECT_EQ(code_of(tie), code + code % 2);
    EXPECT_EQ(code_of(-std::nextafter(tie, 999.0F)), 0x80 + code + 1);
  }
  EXPECT_EQ(code_of(1e9), 0x7E);
  EXPECT_TRUE(std::isnan(kernels::FromFp8(code_of(NAN))));
}

TEST(PassTest, RaggedBatchMatchesFloat64OnAnyRanksInEveryType) {
  for (const DType dtype : kTypes) {
    for (int ranks = 1; ranks <= 4; ++ranks) {
      SCOPED_TRACE(testing::Message() << Name(dtype) << " on " << ranks << " ranks");
      ExpectMatchesReference({}, {.model = {.dtype = dtype},
                                  .pass = {.lengths = {300, 1, 37}, .layout = {{1, ranks}}}});
    }
  }
}

TEST(PassTest, EveryPoolingWorksOnEveryLayout) {
  const internal::Layout layouts[] = {{{1, 3}}, {{1, 3}, TokenOrder::kZigzag}, {{2, 2}}, {{4, 1}}};
  for (const internal::Layout& layout : layouts) {
    for (const Pooling pooling : kPoolings) {
      ExpectMatchesReference(
          {.head_size = 7, .causal = layout.order == TokenOrder::kZigzag},
          {.pass = {.lengths = {2, 41, 1, 18}, .layout = layout, .pooling = pooling}});
    }
  }
}

TEST(PassTest, SpansArePooledOverTheirOwnTokensAndShortened) {
  constexpr int kKept = 5;
  const TempFolder folder;
  const TinyBert bert;
  bert.Save(folder);
  EncodeJob job = {.pass = {.lengths = {7, 290}, .dimensions = kKept}};
  // Overlapping, out of order, and more than fit in one round.
  for (int i = 0; i < 1100; ++i) job.pass.spans.push_back({1, i % 40, 290 - i % 250});
  job.pass.spans.push_back({0, 6, 7});
  const std::vector<double> hidden = bert.Reference(RandomIds(job.pass.lengths), job.pass.lengths);

  for (const Pooling pooling : {Pooling::kCls, Pooling::kMean, Pooling::kLast, Pooling::kMax}) {
    std::vector<double> want;
    for (const encoder::Span& span : job.pass.spans) {
      const int64_t length = span.end - span.begin;
      const auto rows = std::span(hidden).subspan((span.sequence * 7 + span.begin) * bert.width(),
                                                  length * bert.width());
      const std::vector<double> whole = PoolReference(rows, {&length, 1}, pooling);
      want.insert(want.end(), whole.begin(), whole.begin() + kKept);
    }
    job.pass.pooling = pooling;
    for (const int ranks : {1, 3}) {
      job.pass.layout = {{1, ranks}, TokenOrder::kZigzag};
      ASSERT_OK_AND_ASSIGN(const Encoded got, Encode(folder.path(), job));
      ASSERT_EQ(got.pooled.size(), want.size());
      EXPECT_LE(RelativeError(got.pooled, want), ModelTolerance(DType::kF32));
    }
  }
}

TEST(PassTest, RanksWithoutTokensTakePart) {
  ExpectMatchesReference({}, {.pass = {.lengths = {1}, .layout = {{1, 4}}}});
  ExpectMatchesReference({}, {.pass = {.lengths = {2}, .layout = {{2, 2}}}});
}

TEST(PassTest, BatchLongerThanAChunk) {
  ExpectMatchesReference({}, {.pass = {.lengths = std::vector<int64_t>(100, 43)}});
}

TEST(PassTest, SameJobGivesSameBits) {
  const TempFolder folder;
  TinyBert().Save(folder);
  const EncodeJob job = {.pass = {.lengths = {200, 31}, .layout = {{1, 3}}}};
  ASSERT_OK_AND_ASSIGN(const Encoded first, Encode(folder.path(), job));
  ASSERT_OK_AND_ASSIGN(const Encoded second, Encode(folder.path(), job));
  EXPECT_TRUE(first.hidden == second.hidden && first.pooled == second.pooled);
}

TEST(PassTest, OverflowIsAnErrorThatSuggestsBf16) {
  const TempFolder folder;
  Tensors weights = TinyBert().Weights();
  for (float& value : weights["encoder.layer.0.output.dense.weight"].values) value *= 0x1p20F;
  folder.Write("config.json", TinyBert().Config());
  folder.Write("model.safetensors", Safetensors(weights));
  for (const Pooling pooling : {Pooling::kMean, Pooling::kNone}) {
    EncodeJob job = {.model = {.dtype = DType::kF16}, .pass = {.lengths = {9}, .pooling = pooling}};
    EXPECT_TRUE(FailsWith(Encode(folder.path(), job), StatusCode::kOutOfRange, "bf16"));
    job.model.dtype = DType::kBF16;
    EXPECT_OK(Encode(folder.path(), job));
  }
}

class OneRankTest : public testing::Test {
 protected:
  void SetUp() override {
    TinyBert().Save(folder_);
    ASSERT_OK_AND_ASSIGN(device_, kernels::OpenDevice({}));
    ASSERT_OK_AND_ASSIGN(model_, encoder::Model::Load(*device_, folder_.path(), {}));
  }

  absl::StatusOr<std::unique_ptr<encoder::Pass>> Start(std::vector<int64_t> lengths,
                                                       const std::vector<int32_t>& ids) {
    return model_->Start({}, {.lengths = std::move(lengths)}, ids);
  }

  TempFolder folder_;
  std::unique_ptr<kernels::Device> device_;
  std::unique_ptr<encoder::Model> model_;
};

TEST_F(OneRankTest, BadBatchesAreRefused) {
  constexpr StatusCode kInvalid = StatusCode::kInvalidArgument;
  EXPECT_TRUE(FailsWith(Start({}, {}), kInvalid, "no sequence"));
  EXPECT_TRUE(FailsWith(Start({1, 0}, {3}), kInvalid, "sequence 1 has 0 tokens"));
  EXPECT_TRUE(
      FailsWith(Start({301}, {}), kInvalid, "301 tokens, but the model takes from 1 to 300"));
  EXPECT_TRUE(FailsWith(Start({3}, {1, 2}), kInvalid, "there are 2 ids"));
  EXPECT_TRUE(FailsWith(Start({1, 2}, {1, 2, 50}), kInvalid, "token 1 of sequence 1 has id 50"));
  EXPECT_TRUE(FailsWith(Start({1}, {-1}), kInvalid, "has id -1"));
}

TEST_F(OneRankTest, BadSpansAndDimensionsAreRefused) {
  const auto refused = [&](encoder::Span span, int dimensions, const std::string& text) {
    const encoder::PassOptions options = {
        .lengths = {2}, .spans = {span}, .dimensions = dimensions};
    return FailsWith(model_->Start({}, options, std::vector{1, 2}), StatusCode::kInvalidArgument,
                     text);
  };
  EXPECT_TRUE(refused({1, 0, 1}, 0, "of sequence 1, but the batch has 1"));
  EXPECT_TRUE(refused({0, 1, 1}, 0, "[1, 1) is empty"));
  EXPECT_TRUE(refused({0, 0, 3}, 0, "which has 2 tokens"));
  EXPECT_TRUE(refused({0, 0, 2}, 25, "dimensions is 25, but a vector has 24 values"));
}

TEST_F(OneRankTest, CallsOutOfOrderAreRefused) {
  ASSERT_OK_AND_ASSIGN(const auto pass, Start({2}, {1, 2}));
  std::vector<float> row(model_->info().width);
  EXPECT_TRUE(FailsWith(pass->Pool(), StatusCode::kFailedPrecondition));
  EXPECT_TRUE(FailsWith(pass->ReadHidden(0, row), StatusCode::kFailedPrecondition));
  for (int layer = 0; layer < pass->layers(); ++layer) ASSERT_OK(pass->Advance());
  EXPECT_TRUE(FailsWith(pass->Advance(), StatusCode::kFailedPrecondition));
  EXPECT_TRUE(FailsWith(pass->ReadHidden(2, row), StatusCode::kInvalidArgument, "from row 2 of 2"));
}

TEST_F(OneRankTest, PassesInterleaveAndFreeTheirMemory) {
  const int64_t idle = device_->allocated_bytes();
  const std::vector<int64_t> batches[] = {{40}, {3, 5}};
  std::vector<std::unique_ptr<encoder::Pass>> passes;
  for (const auto& lengths : batches) {
    ASSERT_OK_AND_ASSIGN(passes.emplace_back(), Start(lengths, RandomIds(lengths)));
  }
  for (int layer = 0; layer < TinyBert::kLayers; ++layer) {
    for (const auto& pass : passes) ASSERT_OK(pass->Advance());
  }
  for (size_t i = 0; i < passes.size(); ++i) {
    ASSERT_OK_AND_ASSIGN(const std::vector<float> got, passes[i]->Pool());
    const std::vector<double> want = TinyBert().Reference(RandomIds(batches[i]), batches[i]);
    EXPECT_LE(RelativeError(got, PoolReference(want, batches[i], Pooling::kMean)),
              ModelTolerance(DType::kF32));
  }
  passes.clear();
  EXPECT_EQ(device_->allocated_bytes(), idle);
}

}  // namespace
}  // namespace ringattn::test
