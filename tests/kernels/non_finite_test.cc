// A device finds one NaN or infinity wherever it lies. Built once for the CPU and once for the GPU.
#include <cmath>
#include <string>
#include <vector>

#include "kernels/convert.h"
#include "kernels/device.h"
#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"

namespace ringattn::kernels {
namespace {

constexpr DeviceKind kKind = DeviceKind::DEVICE_UNDER_TEST;

class AllFinite : public testing::TestWithParam<DType> {
 protected:
  void SetUp() override {
    if (kKind == DeviceKind::kCuda) {
      SKIP_WITHOUT_GPU();
    }
    ASSERT_OK_AND_ASSIGN(device_, OpenDevice({.kind = kKind}));
  }

  void Put(const Buffer& buffer, int64_t index, float value) {
    const int64_t size = SizeOf(GetParam());
    uint32_t bits = 0;
    FromFloat(GetParam(), &value, &bits, 1);
    ASSERT_OK(device_->Upload(buffer.data() + index * size, &bits, size));
  }

  bool Holds(const Buffer& buffer, int64_t count) {
    return device_->AllFinite(buffer, GetParam(), count).value();
  }

  // The value after the first `count` is a NaN, which must not be read.
  void ExpectFound(int64_t count, const std::vector<int64_t>& places) {
    const float largest = GetParam() == DType::kF16 ? 65504 : 0x1.FEp127F;
    ASSERT_OK_AND_ASSIGN(const Buffer buffer, device_->Allocate((count + 1) * SizeOf(GetParam())));
    ASSERT_OK(device_->FillNormal(buffer.data(), GetParam(), count, /*seed=*/count));
    Put(buffer, count, NAN);
    EXPECT_TRUE(Holds(buffer, count));
    for (const int64_t place : places) {
      for (const float value : {NAN, INFINITY, -INFINITY, largest, -largest}) {
        Put(buffer, place, value);
        EXPECT_EQ(Holds(buffer, count), std::isfinite(value))
            << value << " at " << place << " of " << count;
      }
    }
  }

  std::unique_ptr<Device> device_;
};

TEST_P(AllFinite, LooksAtEveryPlaceOfAShortTensor) {
  std::vector<int64_t> places;
  for (int64_t count = 0; count < 24; places.push_back(count++)) ExpectFound(count, places);
}

// A GPU's threads take more than one piece each of so many bytes.
TEST_P(AllFinite, LooksThroughALongTensor) {
  const int64_t bytes = device_->info().kind == DeviceKind::kCuda ? 1 << 29 : 1 << 20;
  const int64_t count = bytes / SizeOf(GetParam()) + 3;
  ExpectFound(count, {0, count / 3, count - 4, count - 1});
}

// Tests of one name would share one label in ctest.
std::string NameOf(const testing::TestParamInfo<DType>& info) {
  return (kKind == DeviceKind::kCuda ? "cuda_" : "cpu_") + std::string(Name(info.param));
}

INSTANTIATE_TEST_SUITE_P(Types, AllFinite, testing::Values(DType::kF32, DType::kF16, DType::kBF16),
                         NameOf);

}  // namespace
}  // namespace ringattn::kernels
