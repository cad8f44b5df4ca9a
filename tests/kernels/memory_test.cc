// A GPU that cannot give memory, or pin it, says so and goes on working.
#include <utility>
#include <vector>

#include "kernels/device.h"
#include "kernels/host_memory.h"
#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"

namespace ringattn::kernels {
namespace {

class GpuMemory : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_GPU();
    ASSERT_OK_AND_ASSIGN(
        device_, OpenDevice({.kind = DeviceKind::kCuda, .memory_budget = int64_t{1} << 50}));
  }

  void ExpectKernelsStillRun() {
    ASSERT_OK_AND_ASSIGN(const Buffer buffer, device_->Allocate(sizeof(float)));
    ASSERT_OK(device_->FillNormal(buffer.data(), DType::kF32, 1, /*seed=*/1));
    float value = 0;
    ASSERT_OK(device_->Download(&value, buffer.data(), sizeof value));
    EXPECT_NE(value, 0);
  }

  std::unique_ptr<Device> device_;
};

TEST_F(GpuMemory, CachedMemoryMakesRoomWhenTheCardHasLessThanTheBudget) {
  const int64_t bytes = device_->info().total_memory / 100 * 51;
  ASSERT_OK_AND_ASSIGN(Buffer cached, device_->Allocate(bytes));
  device_->set_evictor([&] { return std::exchange(cached, {}).size() > 0; });
  ASSERT_OK_AND_ASSIGN(const Buffer wanted, device_->Allocate(bytes));
  EXPECT_EQ(cached.size(), 0);

  EXPECT_TRUE(absl::IsResourceExhausted(device_->Allocate(bytes).status()));
  EXPECT_EQ(device_->allocated_bytes(), bytes);
  ExpectKernelsStillRun();
}

TEST_F(GpuMemory, AFailureToPinIsReported) {
  std::vector<std::byte> host(1 << 20);
  ASSERT_OK(PinHostMemory(*device_, host.data(), std::ssize(host)));
  EXPECT_THAT(
      std::string(MapHostMemory(*device_, host.data(), std::ssize(host)).status().message()),
      testing::HasSubstr("already mapped"));
  UnpinHostMemory(*device_, host.data());
  ExpectKernelsStillRun();
}

}  // namespace
}  // namespace ringattn::kernels
