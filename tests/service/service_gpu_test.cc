// The daemons on GPUs, which four ranks share if there are fewer.

#include "kernels/device.h"
#include "tests/service/calls.h"
#include "tests/service/faults.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

// Of fp16 through two layers.
constexpr double kHalfTolerance = 1e-2;

ServiceOptions OnGpus() {
  return {.device = "cuda", .model = {.heads = 2, .head_size = 32}, .worker = {"--dtype", "f16"}};
}

TEST(GpuService, ServesOverNcclUnderMpirun) {
  SKIP_WITHOUT_GPU();
  ServiceOptions options = OnGpus();
  options.worker.insert(options.worker.end(), {"--transport", "nccl"});
  Service service(options);
  ASSERT_TRUE(service.StartUnderMpi());
  for (const int cp_size : {1, 3, 4}) {
    const AttendCall attend({.heads = 4, .head_size = 64, .lengths = {700, 0, 33}, .causal = true},
                            cp_size, {.padded = true});
    const auto result = attend.Run(service.client());
    ASSERT_TRUE(attend.IsRight(result));
    EXPECT_EQ(result->report.transport(), "nccl");
    EXPECT_EQ(result->report.kernel(), service.Status().ranks(0).kernels(0));
    const EncodeCall encode(service.options().model, {300, 2, 77}, cp_size);
    EXPECT_TRUE(encode.IsRight(encode.Run(service.client()), kHalfTolerance));
  }
}

TEST(GpuService, AStickyErrorEndsTheWorker) {
  SKIP_WITHOUT_GPU();
  for (const char* transport : {"nccl", "peer-copy"}) {
    SCOPED_TRACE(transport);
    ServiceOptions options = OnGpus();
    options.worker.insert(options.worker.end(), {"--transport", transport});
    BreakDevices(options);
  }
}

void RunFaultRoundsOver(const char* transport) {
  ServiceOptions options = OnGpus();
  options.worker.insert(options.worker.end(), {"--transport", transport});
  RunFaultRounds(options, 10, kHalfTolerance);
}

TEST(GpuService, SurvivesRandomFaultsOverNccl) {
  SKIP_WITHOUT_GPU();
  RunFaultRoundsOver("nccl");
}

TEST(GpuService, SurvivesRandomFaultsOverPeerCopy) {
  SKIP_WITHOUT_GPU();
  RunFaultRoundsOver("peer-copy");
}

}  // namespace
}  // namespace ringattn::test
