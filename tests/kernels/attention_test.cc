// Every kernel against the float64 reference. Built once for the CPU and once for the GPU.
// `cudnn` takes only some of these, and has cudnn_test.cc.
#include <algorithm>
#include <cmath>

#include "tests/kernels/block_runner.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

std::vector<KernelKind> KernelsUnderTest() {
  std::vector<KernelKind> kinds;
  for (const kernels::KernelCapabilities& kernel : kernels::KernelTable()) {
    if (kernel.kind == KernelKind::kCudnn) continue;
    if (kernel.device == DeviceKind::DEVICE_UNDER_TEST) kinds.push_back(kernel.kind);
  }
  return kinds;
}

AttentionSpec Spec(DType dtype, int size, const std::vector<int64_t>& lengths) {
  return {.dtype = dtype,
          .heads = 2,
          .kv_heads = 2,
          .head_size = size,
          .v_head_size = size,
          .lengths = lengths,
          .kv_lengths = lengths};
}

class AttentionKernel : public testing::TestWithParam<KernelKind> {
 protected:
  void SetUp() override {
    const DeviceKind kind = DeviceKind::DEVICE_UNDER_TEST;
    if (kind == DeviceKind::kCuda) {
      SKIP_WITHOUT_GPU();
    }
    ASSERT_OK_AND_ASSIGN(device_, kernels::OpenDevice({.kind = kind}));
    const std::vector<KernelKind> kinds = kernels::KernelsFor(device_->info());
    if (std::count(kinds.begin(), kinds.end(), GetParam()) == 0) {
      GTEST_SKIP() << "this kernel does not run on " << device_->info().name;
    }
  }

  void Check(const AttentionSpec& spec, const Inputs& inputs) {
    const Expected expected = ReferenceAttention(spec, inputs);
    for (const auto& [steps, apart] : {std::pair(1, false), {3, false}, {3, true}}) {
      SCOPED_TRACE(testing::Message()
                   << Name(spec.dtype) << ", sizes " << spec.head_size << '/' << spec.v_head_size
                   << ", causal " << spec.causal << ", " << steps << " steps, apart " << apart);
      ASSERT_OK_AND_ASSIGN(const Computed got,
                           RunBlocks(*device_, GetParam(), spec, inputs, steps, apart));
      EXPECT_LE(RelativeError(got.out, expected.out), Tolerance(spec.dtype));
      EXPECT_LE(LseError(got.lse, expected.lse), kLseTolerance);
    }
  }
  void Check(const AttentionSpec& spec) { Check(spec, RandomInputs(spec, 1)); }

  std::unique_ptr<kernels::Device> device_;
};

TEST_P(AttentionKernel, OneTile) { Check(Spec(DType::kBF16, 128, {128})); }

// 768 rows fill whole pairs of Hopper tiles, and the ragged batch does not.
TEST_P(AttentionKernel, EveryHeadSize) {
  for (const int size : {8, 32, 40, 64, 72, 80, 96, 128, 160, 256}) {
    Check(Spec(DType::kBF16, size, {768}));
    AttentionSpec ragged = Spec(DType::kF16, size, {5, 0, 1, 130, 401});
    ragged.causal = true;
    Check(ragged);
  }
}

TEST_P(AttentionKernel, AnotherSizeForValues) {
  for (const auto& [size, v_size] : {std::pair{192, 128}, {16, 256}, {256, 8}}) {
    AttentionSpec spec = Spec(DType::kF16, size, {300});
    spec.v_head_size = v_size;
    Check(spec);
  }
}

TEST_P(AttentionKernel, Fp32) {
  if (!kernels::CapabilitiesOf(GetParam()).takes_f32) GTEST_SKIP() << "a 16-bit kernel";
  Check(Spec(DType::kF32, 64, {700, 3}));
}

TEST_P(AttentionKernel, MoreTilesThanProcessors) {
  for (const int64_t length : {70, 256}) {
    AttentionSpec spec = Spec(DType::kBF16, 128, std::vector<int64_t>(20, length));
    spec.heads = 12;
    spec.kv_heads = 3;
    spec.causal = true;
    Check(spec);
  }
}

TEST_P(AttentionKernel, QueriesThatSeeNoKey) {
  AttentionSpec spec = Spec(DType::kF16, 128, {760, 256, 256});
  spec.kv_lengths = {150, 0, 900};
  spec.causal = true;
  Check(spec);
  spec.kv_lengths = {0, 0, 0};
  Check(spec);
}

TEST_P(AttentionKernel, Windows) {
  AttentionSpec spec = Spec(DType::kF16, 64, {900, 40});
  for (const Window window : {Window{0, 0}, Window{64, 64}, Window{500, 3}}) {
    spec.window = window;
    Check(spec);
  }
}

TEST_P(AttentionKernel, CapAndBiases) {
  for (const int size : {64, 128, 256}) {
    AttentionSpec spec = Spec(DType::kBF16, size, {333, 50});
    spec.alibi_slopes = {0.25F, 0.004F};
    Check(spec);
    spec.alibi_slopes.clear();
    spec.softcap = 3;
    Check(spec);
    for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
      spec.dense_bias = DenseBias{dtype, 333, 333};
      Check(spec);
    }
  }
}

TEST_P(AttentionKernel, AHugeBiasHidesWholeTilesAtEitherEnd) {
  constexpr int kTokens = 600;
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    for (const float hidden : {-1e9F, -1e10F, -1e30F, -INFINITY}) {
      SCOPED_TRACE(hidden);
      AttentionSpec spec = Spec(dtype, 64, {kTokens});
      spec.dense_bias = DenseBias{DType::kF32, kTokens, kTokens};
      Inputs inputs = RandomInputs(spec, 4);
      for (size_t i = 0; i < inputs.dense_bias.size(); ++i) {
        if (i % kTokens < 260 || i % kTokens >= 380) inputs.dense_bias[i] = hidden;
      }
      Check(spec, inputs);
    }
  }
}

TEST_P(AttentionKernel, ScoresThatKeepRising) {
  const AttentionSpec spec = Spec(DType::kF16, 64, {1024});
  Inputs inputs = RandomInputs(spec, 2);
  for (int64_t row = 0; row < 2 * 1024; ++row) {
    inputs.q[row * 64] = 8;
    inputs.k[row * 64] = static_cast<float>(row - 2048) / 32;
  }
  Check(spec, inputs);
}

TEST_P(AttentionKernel, ScoresThatAreAllNegative) {
  const AttentionSpec spec = Spec(DType::kF16, 64, {1024});
  Inputs inputs = RandomInputs(spec, 2);
  for (int64_t row = 0; row < 2 * 1024; ++row) {
    inputs.q[row * 64] = 16;
    inputs.k[row * 64] = row % 700 == 699 ? -8 : -16;  // A late key outweighs all before it.
  }
  Check(spec, inputs);
}

TEST_P(AttentionKernel, NanStaysInItsOwnSequence) {
  const AttentionSpec spec = Spec(DType::kF16, 64, {70, 90});
  Inputs inputs = RandomInputs(spec, 3);
  const Expected expected = ReferenceAttention(spec, inputs);
  constexpr int kFirst = 70 * 2 * 64;
  for (auto* tensor : {&inputs.q, &inputs.k, &inputs.v}) {
    std::fill(tensor->begin() + kFirst, tensor->end(), NAN);
  }
  ASSERT_OK_AND_ASSIGN(const Computed got, RunBlocks(*device_, GetParam(), spec, inputs, 1));
  EXPECT_LE(RelativeError(std::span(got.out).first(kFirst), std::span(expected.out).first(kFirst)),
            Tolerance(spec.dtype));
  EXPECT_TRUE(std::isnan(got.out.back()));
}

TEST_P(AttentionKernel, BlockMaskAtEveryHeadSize) {
  for (const int size : {32, 64, 72, 128, 192, 256}) {
    for (const int block_size : {64, 128}) {
      AttentionSpec spec = Spec(DType::kBF16, size, {601, 0, 130});
      spec.block_mask = RandomBlockMask(spec, block_size, 2, 0.4, size);
      if (size == 192) spec.v_head_size = 128;
      SCOPED_TRACE(block_size);
      Check(spec);
    }
  }
}

TEST_P(AttentionKernel, BlockMaskWithOtherOptions) {
  for (const int block_size : {64, 128}) {
    SCOPED_TRACE(block_size);
    AttentionSpec spec = Spec(DType::kF16, 64, {450, 77});
    spec.heads = 4;
    spec.kv_lengths = {700, 30};
    spec.block_mask = RandomBlockMask(spec, block_size, 1, 0.6, 1);
    spec.causal = true;
    Check(spec);
    spec.block_mask = RandomBlockMask(spec, block_size, 4, 0.6, 2);
    spec.causal = false;
    spec.window = Window{200, 70};
    spec.softcap = 3;
    Check(spec);
    spec.window.reset();
    spec.dense_bias = DenseBias{DType::kF16, 450, 700};
    Check(spec);
  }
}

TEST_P(AttentionKernel, BlockMaskThatKeepsNothingOrAll) {
  AttentionSpec spec = Spec(DType::kBF16, 128, {300});
  for (const double density : {0, 1}) {
    spec.block_mask = RandomBlockMask(spec, 128, 1, density, 1);
    Check(spec);
  }
}

TEST_P(AttentionKernel, BlockMaskOnMoreTilesThanProcessors) {
  AttentionSpec spec = Spec(DType::kBF16, 32, std::vector<int64_t>(8, 520));
  spec.heads = 8;
  spec.block_mask = RandomBlockMask(spec, 128, 8, 0.3, 1);
  Check(spec);
}

TEST_P(AttentionKernel, BlockMaskThatKeepsMoreThanOneSumOfKeys) {
  AttentionSpec spec = Spec(DType::kBF16, 32, {20});
  spec.kv_lengths = {50'000};
  spec.block_mask = RandomBlockMask(spec, 128, 2, 0.9, 1);
  Check(spec);
}

// A kernel that multiplied them by weights of 0 would give NaN.
TEST_P(AttentionKernel, HiddenBlocksAreNotRead) {
  if (GetParam() == KernelKind::kUnfused) GTEST_SKIP() << "this kernel skips no block";
  AttentionSpec spec = Spec(DType::kF16, 64, {384});
  const std::vector<uint8_t> kept = {1, 0, 1, 0, 0, 1, 1, 0, 0};
  spec.block_mask = BlockMask{128, 1, 3, 3, std::make_shared<const std::vector<uint8_t>>(kept)};
  Inputs inputs = RandomInputs(spec, 1);
  const Expected expected = ReferenceAttention(spec, inputs);
  constexpr int kBlock = 128 * 2 * 64;
  std::fill_n(inputs.v.begin() + kBlock, kBlock, NAN);
  for (const int steps : {1, 4}) {
    ASSERT_OK_AND_ASSIGN(const Computed got,
                         RunBlocks(*device_, GetParam(), spec, inputs, steps, false, 0.3));
    EXPECT_LE(RelativeError(got.out, expected.out), Tolerance(spec.dtype));
  }
}

INSTANTIATE_TEST_SUITE_P(Each, AttentionKernel, testing::ValuesIn(KernelsUnderTest()),
                         [](const auto& info) { return std::string(Name(info.param)); });

}  // namespace
}  // namespace ringattn::test
