// What the GPU's quantizer writes, read back on the host.
#include "kernels/quantizer.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/status_macros.h"
#include "kernels/convert.h"
#include "kernels/device.h"
#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"

namespace ringattn::kernels {
namespace {

constexpr int kRows = 600;  // The last page, and the last block of every size, are partial.
constexpr int kSize = 72;
constexpr PageFormat kFormat(kSize, kSize);

struct Quantized {
  std::vector<int8_t> q = std::vector<int8_t>(size_t{kRows} * kFormat.k_size);
  std::vector<QueryScale> q_scales = std::vector<QueryScale>(kRows);
  std::vector<int8_t> pages = std::vector<int8_t>(CeilDiv(kRows, kPageKeys) * kFormat.bytes());
  std::vector<Centres> centres = std::vector<Centres>(1);

  const int8_t* Page(int key) const { return &pages[key / kPageKeys * kFormat.bytes()]; }

  RunScales Scales(int key) const {
    RunScales scales;
    std::memcpy(&scales,
                Page(key) + kFormat.scales_offset() + key % kPageKeys / kRunKeys * sizeof scales,
                sizeof scales);
    return scales;
  }
  float VScale(int key) const { return Scales(key).v / std::exp2(Scales(key).log2_boost); }

  double Product(int query, int key) const {
    const int8_t* k = Page(key) + KRowOf(key % kPageKeys) * kFormat.k_size;
    double sum = 0;
    for (int c = 0; c < kFormat.k_size; ++c) sum += q[query * kFormat.k_size + c] * k[c];
    return sum * q_scales[query].scale * Scales(key).k + q_scales[query].offset;
  }

  double Value(int key, int channel) const {
    const auto bits = static_cast<uint8_t>(
        Page(key)[kFormat.v_offset() + channel * kPageKeys + VColumnOf(key % kPageKeys)]);
    const int exponent = bits >> 3 & 15;
    const double size = std::ldexp((bits & 7) + (exponent > 0 ? 8 : 0), std::max(exponent, 1) - 10);
    return (bits >= 128 ? -size : size) * VScale(key) + centres[0].v[channel];
  }
};

// With one head, whose rows serve as Q, K and V.
absl::StatusOr<Quantized> Quantize(Device& device, ScaleBlocks blocks, std::vector<float>& values) {
  std::vector<uint16_t> stored(values.size());
  FromFloat(DType::kF16, values.data(), stored.data(), std::ssize(values));
  ToFloat(DType::kF16, stored.data(), values.data(), std::ssize(values));
  ASSIGN_OR_RETURN(const Buffer input, device.AllocateFrom<uint16_t>(stored));
  ASSIGN_OR_RETURN(const Buffer summary, device.Allocate(sizeof(KeySummary)));
  const AttentionProblem problem = {
      .dtype = DType::kF16, .heads = 1, .head_size = kSize, .v_head_size = kSize};
  const TokenRun all = {.length = kRows};
  ASSIGN_OR_RETURN(const auto quantizer, device.PrepareQuantizer(KernelKind::kHopper, problem,
                                                                 {blocks, {all}, {all}, {kRows}}));
  const ConstRows rows = {input.data(), kSize};
  RETURN_IF_ERROR(quantizer->Summarize({rows, rows, rows}, summary.data<KeySummary>()));
  ASSIGN_OR_RETURN(const QuantizedOperands written,
                   quantizer->Quantize({rows, rows, rows}, summary.data<KeySummary>(), 1));
  Quantized result;
  const auto read = [&](auto& to, const void* from) {
    return device.Download(to.data(), from, static_cast<int64_t>(to.size() * sizeof to[0]));
  };
  RETURN_IF_ERROR(read(result.q, written.q));
  RETURN_IF_ERROR(read(result.q_scales, written.q_scales));
  RETURN_IF_ERROR(read(result.pages, written.pages));
  RETURN_IF_ERROR(read(result.centres, written.centres));
  return result;
}

class GpuQuantizer : public testing::TestWithParam<ScaleBlocks> {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_GPU();
    ASSERT_OK_AND_ASSIGN(device_, OpenDevice({.kind = DeviceKind::kCuda}));
    if (KernelsFor(device_->info())[0] != KernelKind::kHopper) GTEST_SKIP() << "it needs Hopper";
    values_ = test::RandomValues(DType::kF32, int64_t{kRows} * kSize, 1);
    for (int row = 0; row < kRows; ++row) {
      // Neighbouring runs differ enough in size to get different boosts.
      for (int c = 1; c < kSize && row / kRunKeys % 2 == 1; ++c) At(row, c) /= 4;
      At(row, 0) = At(row, 0) / 8 + 8;  // Far from 0.
      At(row, 1) += 0.5F;               // Of both signs.
    }
    ASSERT_OK_AND_ASSIGN(got_, Quantize(*device_, GetParam(), values_));
  }

  float& At(int row, int channel) { return values_[row * kSize + channel]; }

  std::unique_ptr<Device> device_;
  std::vector<float> values_;
  Quantized got_;
};

TEST_P(GpuQuantizer, RowsShareAScaleOnlyWithinABlock) {
  for (int row = 1; row < kRows; ++row) {
    SCOPED_TRACE(row);
    EXPECT_EQ(got_.q_scales[row].scale == got_.q_scales[row - 1].scale, row % GetParam().q != 0);
    EXPECT_EQ(got_.Scales(row).k == got_.Scales(row - 1).k, row % GetParam().k != 0);
    EXPECT_EQ(got_.VScale(row) == got_.VScale(row - 1), row % GetParam().v != 0);
  }
}

// Rounding to a step adds noise with a variance of step^2 / 12 to each channel.
TEST_P(GpuQuantizer, ProductsCarryOnlyTheNoiseOfRounding) {
  double errors = 0;  // Each in units of its own variance.
  for (int key = 0; key < kRows; ++key) {
    const int query = (key * 7 + 1) % kRows;
    // The rotation makes rows sqrt(32) times as long, and K's scale takes out all of the 32.
    const double q_step = got_.q_scales[query].scale / std::sqrt(32.0);
    const double k_step = got_.Scales(key).k * std::sqrt(32.0);
    double product = 0;
    double variance = 0;
    for (int c = 0; c < kSize; ++c) {
      product += At(query, c) * At(key, c);
      // The last 8 channels are spread over 32 that repeat each other, and so their errors too.
      const int repeats = c < 64 ? 1 : 4;
      const double centred = At(key, c) - got_.centres[0].k[c];
      variance +=
          repeats * (std::pow(k_step * At(query, c), 2) + std::pow(q_step * centred, 2)) / 12;
    }
    errors += std::pow(got_.Product(query, key) - product, 2) / variance;
  }
  EXPECT_NEAR(errors / kRows, 1, 0.25);
}

TEST_P(GpuQuantizer, EachBlockUsesItsWholeRange) {
  const auto largest = [](int rows, auto row_of) {
    int most = 0;
    for (int i = 0; i < rows * kFormat.k_size; ++i) {
      most = std::max(most, std::abs(row_of(i / kFormat.k_size)[i % kFormat.k_size]));
    }
    return most;
  };
  const int q = GetParam().q;
  EXPECT_EQ(largest(q, [&](int row) { return &got_.q[(q + row) * kFormat.k_size]; }), 127);
  const int k = GetParam().k;
  EXPECT_EQ(largest(k, [&](int row) { return got_.Page(0) + KRowOf(k + row) * kFormat.k_size; }),
            127);
}

TEST_P(GpuQuantizer, ValuesAreCentredOnlyWhereThatShrinksThemAll) {
  EXPECT_NEAR(got_.centres[0].k[0], 8, 0.2);
  EXPECT_NEAR(got_.centres[0].k[1], 0.5, 0.2);
  EXPECT_NEAR(got_.centres[0].v[0], 8, 0.2);
  EXPECT_EQ(got_.centres[0].v[1], 0);
  for (int i = 0; i < kRows * kSize; ++i) {
    const int key = i / kSize;
    const float centred = values_[i] - got_.centres[0].v[i % kSize];
    ASSERT_NEAR(got_.Value(key, i % kSize), values_[i], std::abs(centred) / 16 + 1e-4) << i;
  }
}

TEST_P(GpuQuantizer, AFirstValueNearZeroKeepsItsPrecision) {
  At(0, 0) = 0.01F;
  ASSERT_OK_AND_ASSIGN(got_, Quantize(*device_, GetParam(), values_));
  EXPECT_NEAR(got_.Value(0, 0), At(0, 0), At(0, 0) / 16);
}

// Some of these rows escape the sample, and lie further from the centre than fp16 can count.
TEST_P(GpuQuantizer, TheLargestValuesOfBothSignsSurviveCentring) {
  constexpr float kLarge = 60'000;
  for (int odd_row = 300; odd_row < 305; ++odd_row) {
    for (int row = 0; row < kRows; ++row) At(row, 0) = row == odd_row ? -kLarge : kLarge;
    ASSERT_OK_AND_ASSIGN(got_, Quantize(*device_, GetParam(), values_));
    EXPECT_NEAR(got_.Value(odd_row, 0), -kLarge, 2 * kLarge / 16);
    EXPECT_NEAR(got_.Product(0, odd_row) / (kLarge * kLarge), -1, 0.02);
  }
}

// Ranks weigh in by their keys, and neither a drift nor a period misleads the sample.
TEST_P(GpuQuantizer, ASummaryEstimatesTheSumOfAllKeys) {
  constexpr int kShort = 100;
  constexpr int kLong = 8192;
  constexpr int kChannels = 8;
  std::vector<float> keys((kShort + kLong) * kChannels, 3);
  for (int row = 0; row < kLong; ++row) {
    keys[(kShort + row) * kChannels + 1] = static_cast<float>(row) / kLong;
    keys[(kShort + row) * kChannels + 2] = static_cast<float>(row % 64) / 64;
  }
  std::vector<uint16_t> stored(keys.size());
  FromFloat(DType::kF16, keys.data(), stored.data(), std::ssize(keys));
  ASSERT_OK_AND_ASSIGN(const Buffer input, device_->AllocateFrom<uint16_t>(stored));
  KeySummary got[2];
  ASSERT_OK_AND_ASSIGN(const Buffer summaries, device_->Allocate(sizeof got));
  const QuantizerJob job = {.blocks = GetParam(),
                            .keys = {{0, 0, kShort, 0},
                                     {1, kShort, kLong / 2, kPageKeys},
                                     {1, kShort + kLong / 2, kLong / 2, kPageKeys + kLong / 2}},
                            .kv_lengths = {kShort, kLong}};
  ASSERT_OK_AND_ASSIGN(
      const auto quantizer,
      device_->PrepareQuantizer(
          KernelKind::kHopper,
          {.dtype = DType::kF16, .heads = 1, .head_size = kChannels, .v_head_size = kChannels},
          job));
  const ConstRows rows = {input.data(), kChannels};
  ASSERT_OK(quantizer->Summarize({rows, rows, rows}, summaries.data<KeySummary>()));
  ASSERT_OK(device_->Download(got, summaries.data(), sizeof got));
  EXPECT_EQ(got[0].k_sum[0], 3 * kShort);
  EXPECT_EQ(got[1].k_sum[0], 3 * kLong);
  EXPECT_NEAR(got[1].k_sum[1] / kLong, 0.5, 0.02);
  EXPECT_NEAR(got[1].v_sum[2] / kLong, 0.5, 0.02);
}

INSTANTIATE_TEST_SUITE_P(Blocks, GpuQuantizer,
                         testing::Values(ScaleBlocks{}, ScaleBlocks{64, 64, 256},
                                         ScaleBlocks{64, 32, 32}),
                         [](const auto& info) { return std::to_string(info.index); });

}  // namespace
}  // namespace ringattn::kernels
