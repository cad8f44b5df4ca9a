// The parts of kernels/ that need no GPU: conversions, dispatch, tiles and the memory budget.
#include <bit>
#include <cmath>

#include "kernels/convert.h"
#include "kernels/device.h"
#include "kernels/embedded_ptx.h"
#include "kernels/tiles.h"
#include "tests/support/status_matchers.h"

namespace ringattn::kernels {
namespace {

using ::ringattn::test::FailsWith;
using ::testing::ElementsAre;

float Widen(DType dtype, uint16_t bits) {
  float value = 0;
  ToFloat(dtype, &bits, &value, 1);
  return value;
}

uint16_t Narrow(DType dtype, float value) {
  uint16_t bits = 0;
  FromFloat(dtype, &value, &bits, 1);
  return bits;
}

TEST(Convert, KnowsTheLandmarksOfHalf) {
  EXPECT_EQ(Widen(DType::kF16, 0x3C00), 1);
  EXPECT_EQ(Widen(DType::kF16, 0x0001), 0x1p-24F);
  EXPECT_EQ(Widen(DType::kF16, 0xFBFF), -65504);
  EXPECT_EQ(Narrow(DType::kF16, 65519), 0x7BFF);
  EXPECT_EQ(Narrow(DType::kF16, 65520), 0x7C00);
  EXPECT_EQ(Widen(DType::kF16, 0x7C00), INFINITY);
}

TEST(Convert, RoundsEveryValueToNearestEven) {
  for (const auto& [dtype, infinity] : {std::pair{DType::kF16, 0x7C00}, {DType::kBF16, 0x7F80}}) {
    for (int bits = 0; bits + 1 < infinity; ++bits) {
      const float low = Widen(dtype, bits);
      const float middle = low + (Widen(dtype, bits + 1) - low) / 2;
      ASSERT_EQ(Narrow(dtype, -low), bits | 0x8000);
      ASSERT_EQ(Narrow(dtype, std::nextafter(middle, 0.0F)), bits);
      ASSERT_EQ(Narrow(dtype, middle), bits + bits % 2);
      ASSERT_EQ(Narrow(dtype, std::nextafter(middle, INFINITY)), bits + 1);
    }
    EXPECT_TRUE(std::isnan(Widen(dtype, Narrow(dtype, std::bit_cast<float>(0x7F800001)))));
  }
}

DeviceInfo Gpu(const std::string& name, int compute_capability) {
  return {.kind = DeviceKind::kCuda, .name = name, .compute_capability = compute_capability};
}

TEST(Dispatch, TakesTheFirstKernelThatFits) {
  using enum KernelKind;
  EXPECT_EQ(*ChooseKernel(Gpu("H100", 90), DType::kBF16, kAuto), kHopper);
  EXPECT_EQ(*ChooseKernel(Gpu("H100", 90), DType::kF16, kPortable), kPortable);
  EXPECT_EQ(*ChooseKernel(Gpu("H100", 90), DType::kF32, kHopper), kUnfused);
  EXPECT_EQ(*ChooseKernel(Gpu("A100", 80), DType::kBF16, kHopper), kPortable);
  EXPECT_EQ(*ChooseKernel(Gpu("RTX 5090", 120), DType::kF16, kAuto), kPortable);
  EXPECT_EQ(*ChooseKernel(Gpu("T4", 75), DType::kBF16, kAuto), kUnfused);
  EXPECT_EQ(*ChooseKernel(DeviceInfo{}, DType::kF16, kHopper), kCpu);
  EXPECT_TRUE(FailsWith(ChooseKernel(Gpu("H100", 90), DType::kF16, kCpu),
                        absl::StatusCode::kInvalidArgument, "kernel is cpu"));
  EXPECT_EQ(LaterKernel(kUnfused, kHopper), kUnfused);
  EXPECT_EQ(LaterKernel(kHopper, kPortable), kPortable);
  EXPECT_EQ(LaterKernel(kAuto, kHopper), kHopper);
  EXPECT_EQ(LaterKernel(kHopper, kAuto), kHopper);
  EXPECT_THAT(KernelsFor(Gpu("L40S", 89)), ElementsAre(kPortable, kUnfused));
}

TEST(Dispatch, TakesCudnnWhereHopperCannotRun) {
  using enum KernelKind;
  const auto with_cudnn = [](int compute_capability) {
    DeviceInfo gpu = Gpu("GPU", compute_capability);
    gpu.has_cudnn = true;
    return gpu;
  };
  EXPECT_THAT(KernelsFor(with_cudnn(100)), ElementsAre(kCudnn, kPortable, kUnfused));
  EXPECT_THAT(KernelsFor(with_cudnn(90)), ElementsAre(kHopper, kCudnn, kPortable, kUnfused));
  EXPECT_THAT(KernelsFor(with_cudnn(75)), ElementsAre(kUnfused));
  EXPECT_EQ(*ChooseKernel(with_cudnn(90), DType::kBF16, kCudnn), kCudnn);
  EXPECT_EQ(*ChooseKernel(with_cudnn(100), DType::kF32, kCudnn), kUnfused);
  EXPECT_EQ(*ChooseKernel(Gpu("H100", 90), DType::kBF16, kCudnn), kPortable);
  EXPECT_EQ(LaterKernel(kCudnn, kPortable), kPortable);
}

TEST(Dispatch, RefusesAGpuThatTheBuildCannotServe) {
  constexpr int kBuiltFor[] = {80, 90};
  constexpr auto kRefused = absl::StatusCode::kFailedPrecondition;
  EXPECT_OK(CheckGpuIsServed(Gpu("L40S", 89), kBuiltFor));
  const absl::Status t4 = CheckGpuIsServed(Gpu("Tesla T4", 75), kBuiltFor);
  EXPECT_TRUE(FailsWith(t4, kRefused, "Tesla T4"));
  EXPECT_TRUE(FailsWith(t4, kRefused, "-DCMAKE_CUDA_ARCHITECTURES=75"));
  EXPECT_TRUE(FailsWith(CheckGpuIsServed(Gpu("V100", 70), kBuiltFor), kRefused, "CUDA 12"));
  EXPECT_TRUE(FailsWith(CheckGpuIsServed(Gpu("P100", 60), kBuiltFor), kRefused, "another GPU"));
}

TEST(Dispatch, TakesAGpuThatTheDriverCanCompilePtxFor) {
  const auto served = [](int capability, std::vector<int> machine_code, std::vector<int> ptx) {
    const DeviceInfo gpu = Gpu("GPU", capability);
    return CheckGpuIsServed(gpu, WithCompiledPtx(gpu, machine_code, ptx)).ok();
  };
  EXPECT_TRUE(served(100, {80, 90}, {80, 0}));  // The default preset, on a B200.
  EXPECT_TRUE(served(90, {0}, {80}));
  EXPECT_TRUE(served(103, {100}, {0}));
  EXPECT_TRUE(served(75, {70}, {70}));
  EXPECT_FALSE(served(100, {80, 90}, {0, 0}));
  EXPECT_FALSE(served(75, {80, 90}, {80, 0}));
  EXPECT_FALSE(served(110, {100, 120}, {0, 120}));
  EXPECT_FALSE(served(80, {75}, {75}));  // Its portable kernel would compute nothing.
}

TEST(Tiles, CarryStateOnlyWhereAWindowReachesAnotherStep) {
  const BlockSchedule schedule{.queries = {{0, 300, 1000, 1000}},
                               .steps = {{{0, {{0, 300, 1000}}}}, {{0, {{0, 1000, 0}}}}}};
  const TileSchedule cut = CutIntoTiles(schedule, {.left = 10, .right = 0}, 128);
  ASSERT_THAT(cut.step_starts, ElementsAre(0, 3, 4));
  EXPECT_EQ(cut.slots, 1);
  const Tile& edge = cut.tiles.back();
  EXPECT_TRUE(edge.resume && edge.finish);
  EXPECT_EQ(cut.spans[edge.first_span].position, 990);
  EXPECT_EQ(cut.spans[edge.first_span].length, 10);
}

TEST(Device, HoldsToItsBudget) {
  ASSERT_OK_AND_ASSIGN(const auto device, OpenDevice({.memory_budget = 1000}));
  {
    ASSERT_OK_AND_ASSIGN(const Buffer held, device->Allocate(600));
    EXPECT_TRUE(FailsWith(device->Allocate(401), absl::StatusCode::kResourceExhausted, "401"));
    EXPECT_EQ(device->allocated_bytes(), held.size());
  }
  EXPECT_EQ(device->allocated_bytes(), 0);
}

}  // namespace
}  // namespace ringattn::kernels
