// The cudnn kernel against the float64 reference. Each type, mask and head size takes cuDNN a
// second to compile, so there are few of them.
#include <algorithm>
#include <cmath>

#include "kernels/dispatch.h"
#include "tests/kernels/block_runner.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

constexpr int kSize = 64;

AttentionSpec Spec(DType dtype, const std::vector<int64_t>& lengths, bool causal = false) {
  return {.dtype = dtype,
          .heads = 2,
          .kv_heads = 2,
          .head_size = kSize,
          .v_head_size = kSize,
          .lengths = lengths,
          .kv_lengths = lengths,
          .causal = causal};
}

class Cudnn : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_GPU();
    ASSERT_OK_AND_ASSIGN(device_, kernels::OpenDevice({.kind = DeviceKind::kCuda}));
    if (!device_->info().has_cudnn) GTEST_SKIP() << "the loader finds no cuDNN 9.19 or later";
  }

  // Compares the output's elements from `begin` up to `end`.
  void Check(const AttentionSpec& spec, const Inputs& inputs, int steps, size_t begin = 0,
             size_t end = 0) {
    SCOPED_TRACE(testing::Message()
                 << Name(spec.dtype) << ", size " << spec.head_size << ", causal " << spec.causal
                 << ", " << steps << " steps, from " << begin);
    const Expected expected = ReferenceAttention(spec, inputs);
    ASSERT_OK_AND_ASSIGN(const Computed got,
                         RunBlocks(*device_, KernelKind::kCudnn, spec, inputs, steps));
    const size_t count = (end > 0 ? end : got.out.size()) - begin;
    EXPECT_LE(RelativeError(std::span(got.out).subspan(begin, count),
                            std::span(expected.out).subspan(begin, count)),
              Tolerance(spec.dtype));
    EXPECT_LE(LseError(got.lse, expected.lse), kLseTolerance);
  }

  void Check(const AttentionSpec& spec) {
    for (const int steps : {1, 3}) Check(spec, RandomInputs(spec, 1), steps);
  }

  std::unique_ptr<kernels::Device> device_;
};

TEST_F(Cudnn, RaggedBatches) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    for (const bool causal : {false, true}) Check(Spec(dtype, {5, 0, 1, 130, 401, 128}, causal));
  }
}

TEST_F(Cudnn, MoreSequencesThanOneCallTakes) {
  AttentionSpec spec = Spec(DType::kBF16, std::vector<int64_t>(1100, 7), /*causal=*/true);
  spec.heads = 6;
  Check(spec);
}

// Its pieces are of whole tiles, and alone in their calls. They begin in the middle of the tensors.
TEST_F(Cudnn, ALongSequence) {
  AttentionSpec spec = Spec(DType::kBF16, {3, 4096});
  spec.heads = spec.kv_heads = 1;
  spec.head_size = spec.v_head_size = 8;
  spec.kv_lengths = {5, 16384};
  Inputs inputs = RandomInputs(spec, 1);
  for (const int steps : {1, 2}) Check(spec, inputs, steps);
  for (float& value : inputs.v) value = std::ldexp(value, 40);
  Check(spec, inputs, 2);
}

TEST_F(Cudnn, QueriesThatSeeNoKey) {
  AttentionSpec spec = Spec(DType::kF16, {760, 256, 256}, /*causal=*/true);
  spec.kv_lengths = {150, 0, 900};
  Check(spec);
  spec.kv_lengths = {0, 0, 0};
  Check(spec);
}

TEST_F(Cudnn, OtherHeadSizes) {
  for (const auto& [size, v_size] : {std::pair{8, 8}, {128, 128}, {192, 128}}) {
    AttentionSpec spec = Spec(DType::kF16, {300, 70});
    spec.head_size = size;
    spec.v_head_size = v_size;
    Check(spec);
  }
}

// Partial results in f16 would overflow in the first sequence, and vanish in the third.
TEST_F(Cudnn, ValuesBeyondTheRangeOfF16) {
  constexpr size_t kEach = 100 * 2 * kSize;
  constexpr int kExponents[] = {40, 0, -40, 0};
  const AttentionSpec spec = Spec(DType::kBF16, {100, 100, 100, 100});
  Inputs inputs = RandomInputs(spec, 2);
  for (size_t i = 0; i < inputs.v.size(); ++i) {
    inputs.v[i] = std::ldexp(inputs.v[i], kExponents[i / kEach]);
  }
  for (size_t i = 0; i < 4; ++i) Check(spec, inputs, 3, i * kEach, (i + 1) * kEach);
}

// The two steps give 64.25 and -64. In bf16 they would cancel.
TEST_F(Cudnn, PartialResultsAreFinerThanBf16) {
  const AttentionSpec spec = Spec(DType::kBF16, {256});
  Inputs inputs = RandomInputs(spec, 3);
  std::ranges::fill(inputs.q, 0);
  for (size_t i = 0; i < inputs.v.size(); ++i) {
    constexpr float kByQuarter[] = {64, -64, -64, 64};
    const size_t row = i / (2 * kSize);
    inputs.v[i] = kByQuarter[row / 64] + (row % 2 == 0 && kByQuarter[row / 64] > 0 ? 0.5F : 0);
  }
  Check(spec, inputs, 2);
}

// With three steps, the keys of each piece end in the middle of a tile, before others' NaN.
TEST_F(Cudnn, NanStaysInItsOwnSequence) {
  constexpr size_t kEach = 70 * 2 * kSize;
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    const AttentionSpec spec = Spec(dtype, {70, 70, 70});
    Inputs inputs = RandomInputs(spec, 4);
    const Expected expected = ReferenceAttention(spec, inputs);
    for (auto* tensor : {&inputs.q, &inputs.k, &inputs.v}) {
      std::fill_n(tensor->begin() + kEach, kEach, NAN);
    }
    for (const int steps : {1, 3}) {
      ASSERT_OK_AND_ASSIGN(const Computed got,
                           RunBlocks(*device_, KernelKind::kCudnn, spec, inputs, steps));
      for (const size_t begin : {size_t{0}, 2 * kEach}) {
        EXPECT_LE(RelativeError(std::span(got.out).subspan(begin, kEach),
                                std::span(expected.out).subspan(begin, kEach)),
                  Tolerance(dtype));
      }
      EXPECT_TRUE(std::isnan(got.out[kEach]));
    }
  }
}

TEST_F(Cudnn, LeavesWhatItDoesNotTakeToThePortableKernel) {
  kernels::AttentionProblem problem = {
      .dtype = DType::kF16, .heads = 2, .head_size = kSize, .v_head_size = kSize};
  const kernels::BlockSchedule schedule = {.queries = {{0, 9}}, .steps = {{{0, {{0, 9, 0}}}}}};
  EXPECT_EQ(*ChooseKernel(*device_, problem, schedule, KernelKind::kCudnn), KernelKind::kCudnn);
  problem.mask.left = 3;
  EXPECT_EQ(*ChooseKernel(*device_, problem, schedule, KernelKind::kCudnn), KernelKind::kPortable);
}

}  // namespace
}  // namespace ringattn::test
