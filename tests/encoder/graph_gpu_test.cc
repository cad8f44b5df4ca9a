// Kernels that are launched together, as a CUDA graph, against the same ones launched one by one.
#include <stdexcept>
#include <thread>
#include <vector>

#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "encoder/encoder.h"
#include "kernels/cuda/device.h"
#include "kernels/encoder/ops.h"
#include "ringattn/pacer.h"
#include "tests/encoder/family_checks.h"
#include "tests/encoder/hopper_ops_test.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

using kernels::Buffer;

constexpr int kWidth = 256;
constexpr int64_t kMostRows = 3000;

class Graphs : public HopperOpsTest {
 protected:
  void SetUp() override {
    HopperOpsTest::SetUp();
    if (ops_ != nullptr) weight_ = Random(kWidth, kWidth);
  }

  // A product and a norm, which leave their result where they found their input.
  absl::Status Step(int64_t rows, const Buffer& values, const Buffer& product) {
    RETURN_IF_ERROR(ops_->Linear({.rows = rows,
                                  .inputs = kWidth,
                                  .outputs = kWidth,
                                  .in = values.data(),
                                  .weight = weight_.data(),
                                  .out = product.data()}));
    return ops_->Norm({.rows = rows,
                       .width = kWidth,
                       .in = product.data(),
                       .weight = weight_.data(),
                       .out = values.data()});
  }

  std::vector<uint16_t> Bits(const Buffer& values) {
    std::vector<uint16_t> bits(values.size() / sizeof(uint16_t));
    EXPECT_OK(device_->Download(bits.data(), values.data(), values.size()));
    return bits;
  }

  std::vector<uint16_t> AfterSteps(const std::vector<int64_t>& steps) {
    const Buffer values = Random(kMostRows, kWidth);
    const Buffer product = Random(kMostRows, kWidth);
    for (const int64_t rows : steps) EXPECT_OK(Step(rows, values, product));
    return Bits(values);
  }

  int64_t graphs() const { return kernels::cuda::CountGraphLaunches(*device_); }

  Buffer weight_;
};

// The sizes lead to different kernels, and the host runs far ahead of the GPU.
TEST_F(Graphs, OneGraphServesEverySizeWhileItIsStillRunning) {
  std::vector<int64_t> steps(400);
  for (int64_t i = 0; i < std::ssize(steps); ++i) steps[i] = 1 + i * i * 37 % kMostRows;
  const Buffer values = Random(kMostRows, kWidth);
  const Buffer product = Random(kMostRows, kWidth);
  const Buffer delay = device_->Allocate(int64_t{1} << 30).value();
  for (int i = 0; i < 20; ++i) ASSERT_OK(device_->FillNormal(delay.data(), kType, 1 << 29, i));
  for (const int64_t rows : steps) {
    ASSERT_OK(device_->LaunchTogether([&] { return Step(rows, values, product); }));
  }
  EXPECT_TRUE(Bits(values) == AfterSteps(steps));
  EXPECT_EQ(graphs(), std::ssize(steps));
}

TEST_F(Graphs, OtherWorkKeepsItsPlaceInTheQueue) {
  const Buffer values = Random(kMostRows, kWidth);
  const Buffer product = Random(kMostRows, kWidth);
  std::vector<uint16_t> halfway;
  ASSERT_OK(device_->LaunchTogether([&] {
    RETURN_IF_ERROR(Step(70, values, product));
    std::jthread([&] { EXPECT_OK(device_->Allocate(1 << 20).status()); }).join();
    RETURN_IF_ERROR(Step(5, values, product));
    halfway = Bits(values);
    return Step(11, values, product);
  }));
  EXPECT_EQ(graphs(), 0);
  ASSERT_OK(device_->LaunchTogether([&] {
    RETURN_IF_ERROR(Step(40, values, product));
    RETURN_IF_ERROR(device_->LaunchTogether([&] { return Step(300, values, product); }));
    return Step(9, values, product);
  }));
  EXPECT_EQ(graphs(), 1);
  EXPECT_TRUE(halfway == AfterSteps({70, 5}));
  EXPECT_TRUE(Bits(values) == AfterSteps({70, 5, 11, 40, 300, 9}));
}

TEST_F(Graphs, WorkThatFailsStillQueuesWhatItHeld) {
  const Buffer values = Random(kMostRows, kWidth);
  const Buffer product = Random(kMostRows, kWidth);
  const auto fails = [&] {
    RETURN_IF_ERROR(Step(70, values, product));
    return absl::AbortedError("given up");
  };
  const auto throws = [&]() -> absl::Status {
    RETURN_IF_ERROR(Step(5, values, product));
    throw std::runtime_error("given up");
  };
  EXPECT_TRUE(absl::IsAborted(device_->LaunchTogether(fails)));
  EXPECT_THROW(device_->LaunchTogether(throws).IgnoreError(), std::runtime_error);
  ASSERT_OK(device_->LaunchTogether([&] { return Step(9, values, product); }));
  EXPECT_TRUE(Bits(values) == AfterSteps({70, 5, 9}));
}

// Makes the host slow, so that a small pass takes to graphs. It can also keep the pass from using
// them, by using the queue in every layer.
class SlowPacer final : public internal::Pacer {
 public:
  explicit SlowPacer(kernels::Device* to_wait_for) : device_(to_wait_for) {}

  double slice_flops() const override { return 1e15; }
  absl::StatusOr<bool> Admit(double /*flops*/, bool /*on_side_queue*/) override {
    absl::SleepFor(absl::Microseconds(100));
    if (device_ != nullptr) RETURN_IF_ERROR(device_->Synchronize());
    return true;
  }
  absl::Status AwaitPeers(absl::FunctionRef<absl::Status()> finish) override { return finish(); }

 private:
  kernels::Device* device_;
};

absl::StatusOr<std::vector<float>> Embed(encoder::Model& model, SlowPacer pacer,
                                         const std::vector<int64_t>& lengths) {
  ASSIGN_OR_RETURN(
      const auto pass,
      model.Start({.pacer = &pacer}, {.lengths = lengths, .pooling = encoder::Pooling::kMean},
                  RandomIds(lengths)));
  for (int layer = 0; layer < pass->layers(); ++layer) RETURN_IF_ERROR(pass->Advance());
  return pass->Pool();
}

// Attention's grid grows and shrinks, both with single blocks and with the pairs that 256 leads to.
TEST_F(Graphs, ModelsGiveTheSameBits) {
  const std::vector<std::vector<int64_t>> batches = {
      {16},       {256},     {300, 1, 77}, {256, 256, 256}, std::vector<int64_t>(90, 9), {1},
      {256, 256}, {130, 17}, {256}};
  for (const char* family : {"bert", "qwen3", "gemma3_text", "modernbert"}) {
    for (const bool fp8 : {false, true}) {
      const TempFolder folder;
      folder.Write("config.json",
                   SmallConfig(family, R"("intermediate_size": 256, "num_hidden_layers": 5)"));
      ASSERT_OK_AND_ASSIGN(
          const auto model,
          encoder::Model::Load(*device_, folder.path(),
                               {.dtype = kType, .random_weights = true, .fp8 = fp8}));
      for (const std::vector<int64_t>& lengths : batches) {
        SCOPED_TRACE(testing::Message() << family << ", fp8 " << fp8 << ", " << lengths[0]);
        const int64_t before = graphs();
        ASSERT_OK_AND_ASSIGN(const auto apart, Embed(*model, SlowPacer(device_.get()), lengths));
        EXPECT_EQ(graphs(), before);
        ASSERT_OK_AND_ASSIGN(const auto together, Embed(*model, SlowPacer(nullptr), lengths));
        EXPECT_EQ(graphs(), before + 4);  // All layers but the first.
        EXPECT_TRUE(together == apart);
      }
    }
  }
}

}  // namespace
}  // namespace ringattn::test
