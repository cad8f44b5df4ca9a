// How tasks share a device. A GPU is played by one that only notes what it is asked.
#include "worker/tasks/task_pacer.h"

#include <future>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/status_matchers.h"
#include "worker/rank.h"

namespace ringattn::worker {
namespace {

class NotingDevice final : public kernels::Device {
 public:
  NotingDevice() : Device({.kind = DeviceKind::kCuda}, 0) {}

  void UseSideQueue(bool side) override {
    queue_ = side ? "side" : "main";
    notes.push_back("use " + queue_);
  }
  absl::StatusOr<std::unique_ptr<kernels::Event>> CreateEvent() override {
    return std::make_unique<NotingEvent>(*this);
  }

  absl::Status Upload(void*, const void*, int64_t) override { return Unused(); }
  absl::Status Download(void*, const void*, int64_t) override { return Unused(); }
  absl::Status Copy(void*, const void*, int64_t) override { return Unused(); }
  absl::Status CopyHeads(const kernels::HeadCopy&) override { return Unused(); }
  absl::Status Merge(const kernels::PartialResults&) override { return Unused(); }
  absl::Status Fill(void*, uint8_t, int64_t) override { return Unused(); }
  absl::Status FillNormal(void*, DType, int64_t, uint64_t) override { return Unused(); }
  absl::StatusOr<bool> AllFinite(const kernels::Buffer&, DType, int64_t) override {
    return Unused();
  }
  absl::Status Synchronize() override { return Unused(); }
  absl::StatusOr<std::unique_ptr<kernels::BlockKernel>> PrepareAttention(
      KernelKind, const kernels::AttentionProblem&, const kernels::BlockSchedule&) override {
    return Unused();
  }

  std::vector<std::string> notes;

 private:
  class NotingEvent final : public kernels::Event {
   public:
    explicit NotingEvent(NotingDevice& device) : device_(device) {}

    absl::Status Record() override {
      place_ = absl::StrCat(device_.queue_, " ", ++device_.recorded_);
      return absl::OkStatus();
    }
    absl::Status Wait() override {
      device_.notes.push_back("wait for " + place_);
      return absl::OkStatus();
    }
    absl::StatusOr<double> MillisecondsSince(const Event&) override { return Unused(); }

   private:
    NotingDevice& device_;
    std::string place_;
  };

  static absl::Status Unused() { return absl::UnimplementedError("a pacer has no need of it"); }
  absl::StatusOr<void*> AllocateRaw(int64_t) override { return Unused(); }
  void FreeRaw(void*) override {}

  std::string queue_ = "main";
  int recorded_ = 0;
};

TEST(TaskPacer, StaysOneSliceAheadOfTheSideQueueAndLeavesTheMainOneToOthers) {
  NotingDevice device;
  DeviceThread thread;
  TaskPacer pacer(device, thread, /*slice_flops=*/1, {});
  EXPECT_OK(thread.Run([&] {
    device.UseSideQueue(true);
    for (int slice = 0; slice < 3; ++slice) EXPECT_OK(pacer.Admit(1, /*on_side_queue=*/true));
    return absl::OkStatus();
  }));
  EXPECT_THAT(device.notes, testing::ElementsAre("use side", "use main", "use side",
                                                 "wait for side 1", "use main", "use side"));
}

TEST(Rank, CopiesOnACpuWaitForNoSlice) {
  Rank rank;
  ASSERT_OK_AND_ASSIGN(rank.device, kernels::OpenDevice({}));
  std::future<absl::Status> copy;
  EXPECT_OK(rank.thread.Run([&] {
    copy = std::async(std::launch::async, [&] { return rank.RunCopy(absl::OkStatus); });
    EXPECT_EQ(copy.wait_for(std::chrono::minutes(1)), std::future_status::ready);
    return absl::OkStatus();
  }));
  EXPECT_OK(copy.get());
}

}  // namespace
}  // namespace ringattn::worker
