// The executor on every kernel of this GPU, with ranks as threads.
#include "tests/ringattn/sweep.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

class GpuExecutor : public testing::TestWithParam<KernelKind> {};

void Sweep(KernelKind kernel, int count, Job (*make)(uint64_t seed)) {
  SKIP_WITHOUT_GPU();
  ASSERT_OK_AND_ASSIGN(const auto cluster, Cluster::Create(DeviceKind::kCuda, kMaxRanks, {}));
  const std::vector<KernelKind> kernels = kernels::KernelsFor(cluster->device(0).info());
  if (std::find(kernels.begin(), kernels.end(), kernel) == kernels.end()) {
    GTEST_SKIP() << "this GPU cannot run the kernel";
  }
  ExpectCorrectSweep(*cluster, kernel, 0, count, make);
}

TEST_P(GpuExecutor, RandomJobsMatchTheReference) { Sweep(GetParam(), 200, RandomJob); }

TEST_P(GpuExecutor, TakesACallersShardsAndMemory) { Sweep(GetParam(), 80, RandomCallersJob); }

TEST_P(GpuExecutor, MaskedJobsMatchTheReference) { Sweep(GetParam(), 90, RandomMaskedJob); }

TEST_P(GpuExecutor, RandomContextsMatchTheReference) { Sweep(GetParam(), 40, RandomContextJob); }

TEST_P(GpuExecutor, AHugeBiasHidesFarKeys) { Sweep(GetParam(), 6, HiddenBucketsJob); }

// Every block takes many tiles in quick succession, each with very few keys.
TEST(GpuHopper, ManyShortSequencesMatchTheReference) {
  Sweep(KernelKind::kHopper, 6, [](uint64_t seed) {
    AttentionSpec spec = {.heads = 4, .head_size = seed % 2 == 0 ? 64 : 128, .causal = seed < 4};
    for (int i = 0; i < 400; ++i) spec.lengths.push_back(i % 40 == 0 ? 400 : 1 + i * 7 % 60);
    spec.kv_lengths = spec.lengths;
    if (seed / 2 == 1) spec.sage = Sage{};
    return Job{spec, seed < 4 ? 1 : 2};
  });
}

TEST(GpuSage, RandomJobsMatchTheReference) { Sweep(KernelKind::kHopper, 200, RandomSageJob); }

TEST(GpuSage, MaskedJobsMatchTheReference) { Sweep(KernelKind::kHopper, 90, RandomMaskedSageJob); }

TEST(GpuSage, TakesACallersShardsAndMemory) {
  Sweep(KernelKind::kHopper, 80, RandomCallersSageJob);
}

// Long enough for blocks to work in pairs, with ranks that end in partial pages.
TEST(GpuSage, LongSequencesMatchTheReference) {
  Sweep(KernelKind::kHopper, 16, [](uint64_t seed) {
    constexpr int kSizes[] = {64, 72, 80, 128};
    const AttentionSpec spec = {.dtype = DType::kF16,
                                .heads = 2,
                                .kv_heads = 1,
                                .head_size = kSizes[seed % 4],
                                .lengths = {1020},
                                .kv_lengths = {1700},
                                .causal = seed / 4 % 2 == 1,
                                .sage = Sage{}};
    return Job{.spec = spec,
               .ranks = seed % 3 == 0 ? 1 : 2,
               .values = seed < 8 ? Values::kNormal : Values::kCounted};
  });
}

// A little over one wave of items, so that a sequence ends in low tiles.
TEST(GpuSage, LowTilesMatchTheReference) {
  Sweep(KernelKind::kHopper, 8, [](uint64_t seed) {
    AttentionSpec spec = {.dtype = DType::kF16,
                          .heads = 32,
                          .kv_heads = 4,
                          .head_size = seed % 2 == 0 ? 64 : 128,
                          .lengths = {30, 850 + 14 * static_cast<int64_t>(seed)},
                          .kv_lengths = {150, 200},
                          .sage = Sage{}};
    if (seed >= 6) spec.alibi_slopes.assign(spec.heads, 0.001F);
    return Job{.spec = spec, .values = seed < 3 ? Values::kCounted : Values::kNormal};
  });
}

TEST(GpuSage, RunsWithEmptyShardsAndNoKeys) {
  Sweep(KernelKind::kHopper, kEmptyJobs, [](uint64_t index) {
    Job job = EmptyJob(index);
    job.spec.dtype = DType::kBF16;
    job.spec.sage = Sage{};
    job.values = Values::kCounted;
    return job;
  });
}

// With only what cuDNN takes, and one head size, since it compiles kernels for each.
Job ForCudnn(Job job) {
  const AttentionSpec& spec = job.spec;
  job.spec = {.dtype = spec.dtype == DType::kF16 ? DType::kF16 : DType::kBF16,
              .heads = spec.heads,
              .kv_heads = spec.kv_heads,
              .head_size = 69,
              .lengths = spec.lengths,
              .kv_lengths = spec.kv_lengths,
              .q_scaling = spec.q_scaling,
              .causal = spec.causal};
  return job;
}

TEST(GpuCudnn, RandomJobsMatchTheReference) {
  Sweep(KernelKind::kCudnn, 60, [](uint64_t seed) {
    return ForCudnn(seed % 2 == 0 ? RandomJob(seed) : RandomCallersJob(seed));
  });
  Sweep(KernelKind::kCudnn, kEmptyJobs, [](uint64_t index) { return ForCudnn(EmptyJob(index)); });
}

TEST(GpuCudnn, LeavesContextsToTheNextKernel) { Sweep(KernelKind::kCudnn, 8, RandomContextJob); }

std::vector<KernelKind> GpuKernels() {
  std::vector<KernelKind> kinds;
  for (const kernels::KernelCapabilities& kernel : kernels::KernelTable()) {
    if (kernel.kind == KernelKind::kCudnn) continue;
    if (kernel.device == DeviceKind::kCuda) kinds.push_back(kernel.kind);
  }
  return kinds;
}

INSTANTIATE_TEST_SUITE_P(Kernels, GpuExecutor, testing::ValuesIn(GpuKernels()),
                         [](const auto& info) { return std::string(Name(info.param)); });

}  // namespace
}  // namespace ringattn::test
