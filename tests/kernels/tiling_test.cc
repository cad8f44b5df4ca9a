// How a GPU kernel cuts up its work must not show in the results.
#include <algorithm>
#include <numeric>

#include "tests/kernels/block_runner.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

AttentionSpec Spec(int heads, int size, const std::vector<int64_t>& lengths) {
  return {.dtype = DType::kBF16,
          .heads = heads,
          .kv_heads = heads,
          .head_size = size,
          .v_head_size = size,
          .lengths = lengths,
          .kv_lengths = lengths};
}

class Tiling : public testing::TestWithParam<KernelKind> {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_GPU();
    ASSERT_OK_AND_ASSIGN(device_, kernels::OpenDevice({.kind = DeviceKind::kCuda}));
    if (std::ranges::count(kernels::KernelsFor(device_->info()), GetParam()) == 0) {
      GTEST_SKIP() << "this kernel does not run on " << device_->info().name;
    }
  }

  Computed Compute(const AttentionSpec& spec, const Inputs& inputs, int steps, double share = 1) {
    absl::StatusOr<Computed> computed =
        RunBlocks(*device_, GetParam(), spec, inputs, steps, /*apart=*/false, share);
    EXPECT_OK(computed.status());
    return std::move(computed).value_or(Computed{});
  }

  // The first sequence of `batch`, among neighbours with large queries, and then alone.
  void ExpectSameAlone(const AttentionSpec& batch) {
    Inputs inputs = RandomInputs(batch, 4);
    const int64_t values = batch.lengths[0] * batch.heads * batch.head_size;
    for (int64_t i = 0; i < std::ssize(inputs.q); ++i) inputs.q[i] *= i < values ? 2 : 32;
    AttentionSpec single = batch;
    single.lengths = single.kv_lengths = {batch.lengths[0]};
    Inputs own;
    own.q.assign(inputs.q.begin(), inputs.q.begin() + values);
    own.k.assign(inputs.k.begin(), inputs.k.begin() + values);
    own.v.assign(inputs.v.begin(), inputs.v.begin() + values);
    for (const int steps : {1, 2}) {
      const Computed alone = Compute(single, own, steps);
      Computed together = Compute(batch, inputs, steps);
      together.out.resize(values);
      together.lse.resize(values / batch.head_size);
      EXPECT_TRUE(alone.out == together.out && alone.lse == together.lse)
          << "size " << batch.head_size << ", " << batch.lengths[0] << " tokens, " << steps
          << " steps, causal " << batch.causal << ", window " << batch.window.has_value();
    }
  }

  std::unique_ptr<kernels::Device> device_;
};

// The batches lead to tiles of different heights, alone and in pairs.
TEST_P(Tiling, ASequenceHasTheSameBitsInAnyBatch) {
  for (const int size : {32, 64, 128}) {
    for (const std::vector<int64_t>& lengths :
         {std::vector<int64_t>{611, 90}, {768, 33}, {387, 1536, 1536, 1536, 1536}}) {
      AttentionSpec spec = Spec(size <= 64 ? 11 : 2, size, lengths);
      ExpectSameAlone(spec);
      spec.causal = true;
      ExpectSameAlone(spec);
      spec.causal = false;
      spec.window = {200, 64};
      ExpectSameAlone(spec);
    }
  }
}

// Enough items for every processor to take several, dealt out or claimed.
TEST_P(Tiling, ManyItemsAreRightWholeAndInParts) {
  for (const int size : {32, 64, 80, 128}) {
    for (const int length : {20, size == 128 ? 256 : 40}) {
      AttentionSpec spec = Spec(4, size, std::vector<int64_t>(length == 256 ? 40 : 120, length));
      std::ranges::fill(spec.kv_lengths, 20);
      if (length > 20) spec.kv_lengths[7] = 2800;
      const Inputs inputs = RandomInputs(spec, 5);
      const Expected expected = ReferenceAttention(spec, inputs);
      for (const int steps : {1, 3}) {
        SCOPED_TRACE(testing::Message() << size << ", " << length << ", " << steps << " steps");
        const Computed whole = Compute(spec, inputs, steps);
        EXPECT_LE(RelativeError(whole.out, expected.out), Tolerance(spec.dtype));
        EXPECT_LE(LseError(whole.lse, expected.lse), kLseTolerance);
        EXPECT_TRUE(Compute(spec, inputs, steps, 0.1).out == whole.out);
      }
    }
  }
}

// Each processor's warpgroups go to and fro between works in which they have queries and works in
// which they have none. The lengths choose low tiles and then tall ones, and the window pairs of
// blocks.
TEST_P(Tiling, WarpgroupsWithoutQueriesKeepInStep) {
  for (const int size : {32, 64}) {
    for (const std::vector<int64_t>& pattern :
         {std::vector<int64_t>{1, 64, 65, 30, 128, 200}, {150, 193, 320, 20, 129, 190, 512}}) {
      std::vector<int64_t> lengths;
      for (size_t i = 0; i < 12 * pattern.size(); ++i)
        lengths.push_back(pattern[i % pattern.size()]);
      AttentionSpec spec = Spec(5, size, lengths);
      const Inputs inputs = RandomInputs(spec, 7);
      for (const bool windowed : {false, true}) {
        if (windowed) spec.window = {100, 9000};
        const Expected expected = ReferenceAttention(spec, inputs);
        for (const int steps : {1, 3}) {
          SCOPED_TRACE(testing::Message() << size << ", " << pattern[0] << ", " << windowed << ", "
                                          << steps << " steps");
          const Computed got = Compute(spec, inputs, steps);
          EXPECT_LE(RelativeError(got.out, expected.out), Tolerance(spec.dtype));
          EXPECT_LE(LseError(got.lse, expected.lse), kLseTolerance);
        }
      }
    }
  }
}

// Tensor cores round towards 0, so one long sum of positive values would come out too small.
TEST_P(Tiling, ALongSumOfPositiveValuesKeepsItsSize) {
  if (GetParam() != KernelKind::kHopper) GTEST_SKIP() << "only hopper cuts long sums";
  for (const int size : {80, 128}) {
    AttentionSpec spec = Spec(1, size, {17});
    spec.dtype = DType::kF16;
    spec.kv_lengths = {150'000};
    Inputs inputs = RandomInputs(spec, 6);
    for (float& value : inputs.v) value = std::abs(value);
    const Expected expected = ReferenceAttention(spec, inputs);
    for (const int steps : {1, 2}) {
      const Computed got = Compute(spec, inputs, steps);
      EXPECT_LE(RelativeError(got.out, expected.out), Tolerance(spec.dtype));
      EXPECT_LE(LseError(got.lse, expected.lse), kLseTolerance);
      EXPECT_NEAR(std::reduce(got.out.begin(), got.out.end(), 0.0) /
                      std::reduce(expected.out.begin(), expected.out.end(), 0.0),
                  1, 4e-4);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Tiling, testing::Values(KernelKind::kHopper, KernelKind::kPortable),
                         [](const auto& info) { return std::string(Name(info.param)); });

}  // namespace
}  // namespace ringattn::test
