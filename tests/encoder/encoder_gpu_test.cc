#include "tests/encoder/family_checks.h"
#include "tests/encoder/harness.h"
#include "tests/encoder/op_checks.h"
#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

class EncoderGpuTest : public testing::TestWithParam<DType> {
 protected:
  void SetUp() override { SKIP_WITHOUT_GPU(); }

  static EncodeJob Job(std::vector<int64_t> lengths, int ranks) {
    return {.device = DeviceKind::kCuda,
            .model = {.dtype = GetParam()},
            .pass = {.lengths = std::move(lengths), .layout = {.mesh = {1, ranks}}}};
  }
};

TEST_P(EncoderGpuTest, OpsMatchFloat64) {
  ExpectOpsMatchReference(DeviceKind::kCuda, GetParam(), /*rows=*/517, /*width=*/37);
  ExpectOpsMatchReference(DeviceKind::kCuda, GetParam(), /*rows=*/130, /*width=*/776);
  ExpectOpsMatchReference(DeviceKind::kCuda, GetParam(), /*rows=*/1, /*width=*/384);
  // Past what a norm keeps in registers.
  ExpectOpsMatchReference(DeviceKind::kCuda, GetParam(), /*rows=*/9, /*width=*/1304);
  ExpectOpsMatchReference(DeviceKind::kCuda, GetParam(), /*rows=*/9, /*width=*/201);
  ExpectOpsMatchReference(DeviceKind::kCuda, GetParam(), /*rows=*/3, /*width=*/4160);
  // Whole panels, as Hopper's own product takes.
  ExpectOpsMatchReference(DeviceKind::kCuda, GetParam(), /*rows=*/700, /*width=*/64);
  ExpectOpsMatchReference(DeviceKind::kCuda, GetParam(), /*rows=*/33, /*width=*/72,
                          /*batch_invariant=*/true);
}

TEST_P(EncoderGpuTest, Fp8OpsMatchFloat64) {
  ExpectFp8MatchesReference(GetParam(), /*rows=*/300, /*width=*/256);
  ExpectFp8MatchesReference(GetParam(), /*rows=*/5, /*width=*/1152);
}

// A matrix's weights and inputs each add an error of up to 2^-5, and a token passes through 8.
TEST_P(EncoderGpuTest, Fp8ModelsStayNearTheCpu) {
  for (const char* family : {"bert", "qwen3", "gemma3_text", "modernbert"}) {
    for (const char* inner : {R"("intermediate_size": 256)", ""}) {
      SCOPED_TRACE(testing::Message() << family << " " << inner);
      const TempFolder folder;
      folder.Write("config.json", SmallConfig(family, inner));
      EncodeJob job = Job({300, 1, 77}, /*ranks=*/2);
      job.model.random_weights = job.model.fp8 = true;
      ASSERT_OK_AND_ASSIGN(const Encoded gpu, Encode(folder.path(), job));
      ASSERT_OK_AND_ASSIGN(
          const Encoded cpu,
          Encode(folder.path(), {.model = {.random_weights = true}, .pass = job.pass}));
      EXPECT_LE(
          RelativeError(gpu.hidden, std::vector<double>(cpu.hidden.begin(), cpu.hidden.end())),
          4 * 0x1p-5);
    }
  }
}

TEST_P(EncoderGpuTest, BatchInvariantModelsIgnoreTheBatch) {
  EncodeJob job = Job({}, /*ranks=*/1);
  job.model.batch_invariant = true;
  if (GetParam() == DType::kF32) {
    const TempFolder folder;
    TinyBert().Save(folder);
    EXPECT_THAT(std::string(Encode(folder.path(), job).status().message()),
                testing::HasSubstr("--batch-invariant cannot run in f32"));
    return;
  }
  ExpectBatchDoesNotMatter(job, /*neighbours=*/30);
  job.model.fp8 = true;
  ExpectBatchDoesNotMatter(job, /*neighbours=*/30);
  job.model.fp8 = false;
  job.pass.kernel = KernelKind::kPortable;
  ExpectBatchDoesNotMatter(job, /*neighbours=*/3);
}

TEST_P(EncoderGpuTest, ModelMatchesFloat64OnEveryKernel) {
  for (const KernelKind kernel : {KernelKind::kAuto, KernelKind::kPortable, KernelKind::kUnfused}) {
    for (const int ranks : {1, 3}) {
      SCOPED_TRACE(testing::Message() << Name(kernel) << " on " << ranks << " ranks");
      EncodeJob job = Job({300, 1, 77}, ranks);
      job.pass.kernel = kernel;
      ExpectMatchesReference({.heads = 2, .head_size = 32, .inner = 128}, job);
    }
  }
}

TEST_P(EncoderGpuTest, EveryFamilyMatchesTheCpu) {
  ExpectFamiliesMatchOneCpuRank(Job({300, 1, 77}, /*ranks=*/1));
  ExpectFamiliesMatchOneCpuRank(Job({300, 1, 77}, /*ranks=*/3));
}

TEST_P(EncoderGpuTest, EveryPoolingMatchesFloat64) {
  using enum encoder::Pooling;
  for (const encoder::Pooling pooling : {kCls, kLast, kMax, kWeightedMean, kSqrtMean}) {
    EncodeJob job = Job({300, 1, 77}, /*ranks=*/2);
    job.pass.pooling = pooling;
    ExpectMatchesReference({}, job);
  }
}

TEST_P(EncoderGpuTest, OddSizesAndEmptyShardsWork) {
  ExpectMatchesReference({.head_size = 7, .inner = 33}, Job({50, 9}, /*ranks=*/2));
  ExpectMatchesReference({}, Job({2}, /*ranks=*/3));
}

TEST_P(EncoderGpuTest, MatchesTheCpuPastOneChunk) {
  const TempFolder folder;
  TinyBert().Save(folder);
  const EncodeJob job = Job(std::vector<int64_t>(700, 47), /*ranks=*/1);
  ASSERT_OK_AND_ASSIGN(const Encoded gpu, Encode(folder.path(), job));
  ASSERT_OK_AND_ASSIGN(const Encoded again, Encode(folder.path(), job));
  ASSERT_OK_AND_ASSIGN(const Encoded cpu, Encode(folder.path(), {.pass = job.pass}));
  EXPECT_LE(RelativeError(gpu.hidden, std::vector<double>(cpu.hidden.begin(), cpu.hidden.end())),
            ModelTolerance(GetParam()));
  EXPECT_TRUE(gpu.hidden == again.hidden && gpu.pooled == again.pooled);
}

INSTANTIATE_TEST_SUITE_P(Types, EncoderGpuTest,
                         testing::Values(DType::kF32, DType::kF16, DType::kBF16),
                         [](const auto& info) { return std::string(Name(info.param)); });

}  // namespace
}  // namespace ringattn::test
