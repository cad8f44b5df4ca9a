#include "coordinator/scheduling/precision.h"

#include "daemon/wire.h"
#include "tests/support/status_matchers.h"

namespace ringattn::coordinator {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

internal::ValidSpec Spec(DType dtype = DType::kBF16, int head_size = 128) {
  return *internal::ValidSpec::From(
      {.dtype = dtype, .heads = 2, .head_size = head_size, .lengths = {100}});
}

v1::Execution InBlocks(int q, int k, int v, v1::Kernel kernel = v1::KERNEL_AUTO) {
  v1::Execution execution;
  execution.set_kernel(kernel);
  execution.mutable_sage()->set_q_block(q);
  execution.mutable_sage()->set_k_block(k);
  execution.mutable_sage()->set_v_block(v);
  return execution;
}

v1::Report ReportOf(const Precision& precision) {
  v1::Report report;
  precision.Report(report);
  return report;
}

TEST(Precision, IsExactUnlessAsked) {
  const internal::ValidSpec spec = Spec();
  const Precision precision(spec, {}, KernelKind::kHopper);
  EXPECT_FALSE(precision.spec()->sage);
  EXPECT_EQ(ReportOf(precision).precision(), "exact");
  EXPECT_THAT(ReportOf(precision).notes(), ElementsAre());
}

TEST(Precision, GivesTheBlocksToATasksAttention) {
  const internal::ValidSpec spec = Spec();
  const Precision precision(spec, InBlocks(64, 64, 256), KernelKind::kHopper);
  EXPECT_EQ(precision.spec()->sage, (Sage{64, 64, 256}));
  EXPECT_EQ(ReportOf(precision).precision(), "sage");
  EXPECT_THAT(ReportOf(precision).notes(), ElementsAre());
  EXPECT_EQ(daemon::ToProto(*precision.spec()).sage().v_block(), 256);
}

TEST(Precision, FallsBackAndSaysWhy) {
  const auto expect = [](const internal::ValidSpec& spec, const v1::Execution& execution,
                         KernelKind weakest, const char* cause) {
    const Precision precision(spec, execution, weakest);
    EXPECT_FALSE(daemon::ToProto(*precision.spec()).has_sage()) << cause;
    EXPECT_FALSE(precision.spec()->sage) << cause;
    EXPECT_EQ(ReportOf(precision).precision(), "exact") << cause;
    EXPECT_THAT(ReportOf(precision).notes(), ElementsAre(HasSubstr(cause)));
  };
  expect(Spec(DType::kF32), InBlocks(0, 0, 0), KernelKind::kHopper, "f32");
  expect(Spec(DType::kF16, 256), InBlocks(0, 0, 0), KernelKind::kHopper, "256");
  expect(Spec(), InBlocks(1, 2, 3), KernelKind::kHopper, "1,2,3");
  expect(Spec(), InBlocks(0, 0, 0), KernelKind::kPortable, "portable");
  expect(Spec(), InBlocks(0, 0, 0, v1::KERNEL_UNFUSED), KernelKind::kHopper, "unfused");
  expect(Spec(), InBlocks(0, 0, 0, v1::KERNEL_HOPPER), KernelKind::kCpu, "cpu");
}

TEST(WeakestKernel, CountsEveryRankThatTheJobMayGet) {
  v1::Rank old;
  for (const char* kernel : {"portable", "unfused"}) old.add_kernels(kernel);
  v1::Rank recent = old;
  recent.add_kernels("hopper");
  const Epoch epoch = {
      .best_kernels = {{0, BestKernel(recent)}, {1, BestKernel(old)}, {2, BestKernel(recent)}}};
  EXPECT_EQ(WeakestKernel(epoch, {}), KernelKind::kPortable);
  EXPECT_EQ(WeakestKernel(epoch, std::vector{2, 1}), KernelKind::kPortable);
  EXPECT_EQ(WeakestKernel(epoch, std::vector{2, 0}), KernelKind::kHopper);
}

}  // namespace
}  // namespace ringattn::coordinator
