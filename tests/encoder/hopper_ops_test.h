// A fixture with the encoder's operations on a Hopper GPU. Without one, it skips the test.
#pragma once

#include <memory>

#include "kernels/encoder/ops.h"
#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {

class HopperOpsTest : public testing::Test {
 protected:
  static constexpr DType kType = DType::kBF16;

  void SetUp() override {
    SKIP_WITHOUT_GPU();
    ASSERT_OK_AND_ASSIGN(device_, kernels::OpenDevice({.kind = DeviceKind::kCuda}));
    if (KernelsFor(device_->info())[0] != KernelKind::kHopper) GTEST_SKIP() << "it needs Hopper";
    ASSERT_OK_AND_ASSIGN(ops_, kernels::EncoderOps::Create(*device_, kType));
  }

  kernels::Buffer Random(int64_t rows, int width) {
    kernels::Buffer matrix = device_->Allocate(rows * width * SizeOf(kType)).value();
    EXPECT_OK(device_->FillNormal(matrix.data(), kType, rows * width, /*seed=*/rows));
    return matrix;
  }

  std::unique_ptr<kernels::Device> device_;
  std::unique_ptr<kernels::EncoderOps> ops_;
};

}  // namespace ringattn::test
