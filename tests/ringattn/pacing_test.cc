// Attention in slices, and ranks that stop each on their own.
#include <map>

#include "base/status_macros.h"
#include "kernels/tiles.h"
#include "ringattn/executor.h"
#include "ringattn/pacer.h"
#include "ringattn/plan/plan.h"
#include "ringattn/plan/slices.h"
#include "tests/ringattn/sweep.h"
#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

using internal::ValidSpec;

// It wants the smallest slices, and only so many of them.
struct CountingPacer final : internal::Pacer {
  double slice_flops() const override { return 1; }
  absl::StatusOr<bool> Admit(double, bool) override { return ++asked <= wanted; }
  absl::Status AwaitPeers(absl::FunctionRef<absl::Status()> finish) override { return finish(); }

  int wanted = 1 << 30;
  int asked = 0;
};

// This rank's output, on random inputs.
absl::StatusOr<std::vector<float>> Attend(kernels::Device& device, internal::Group group,
                                          const ValidSpec& spec, Strategy strategy,
                                          internal::Pacer* pacer) {
  group.pacer = pacer;
  const internal::Layout layout = ChooseLayout(spec, group.size(), strategy);
  const int64_t rows =
      internal::CountRows(ShardOf(spec, internal::Side::kQuery, layout, group.rank));
  std::vector<float> out(rows * spec->heads * spec->head_size);
  std::vector<std::vector<float>> inputs(3, out);
  for (int i = 0; i < 3; ++i) {
    RETURN_IF_ERROR(
        device.FillNormal(inputs[i].data(), DType::kF32, std::ssize(out), 3 * group.rank + i));
  }
  ASSIGN_OR_RETURN(const auto executor,
                   internal::Executor::Create(device, group, spec, layout, {}));
  RETURN_IF_ERROR(executor->Run({.q = {inputs[0].data()},
                                 .k = {inputs[1].data()},
                                 .v = {inputs[2].data()},
                                 .out = {out.data()}}));
  RETURN_IF_ERROR(Drain(device, group));
  return out;
}

TEST(Pacing, SlicesChangeNoBitAndRanksMayStopAnywhere) {
  constexpr int kRanks = 2;
  ASSERT_OK_AND_ASSIGN(const auto cluster,
                       Cluster::Create(DeviceKind::kCpu, kRanks, TransportKind::kGloo));
  // Enough for several slices, however many cores there are.
  const int heads = 8 * cluster->device(0).info().processors;
  std::vector<AttentionSpec> specs(
      4, {.dtype = DType::kF32, .heads = heads, .head_size = 2, .lengths = {1700, 3, 0, 600}});
  specs[1].causal = true;
  specs[2].window = {300, 20};
  specs[3].block_mask = RandomBlockMask(specs[3], 64, heads, 0.3, 1);
  for (const AttentionSpec& given : specs) {
    ASSERT_OK_AND_ASSIGN(const ValidSpec spec, ValidSpec::From(given));
    for (const Strategy strategy : {Strategy::kRing, Strategy::kUlysses}) {
      EXPECT_OK(cluster->Run(kRanks, [&](kernels::Device& device, const internal::Group& group) {
        CountingPacer stopped, paced;
        stopped.wanted = 3 * group.rank;
        RETURN_IF_ERROR(Attend(device, group, spec, strategy, &stopped).status());
        ASSIGN_OR_RETURN(const auto sliced, Attend(device, group, spec, strategy, &paced));
        ASSIGN_OR_RETURN(const auto whole, Attend(device, group, spec, strategy, nullptr));
        EXPECT_TRUE(sliced == whole);
        EXPECT_GT(paced.asked, kRanks);
        return absl::OkStatus();
      }));
    }
  }
}

// What a kernel does for each tile of queries, by its first row: the keys of each visit, in order.
std::map<int, std::vector<std::vector<int>>> VisitsOf(const kernels::TileSchedule& tiles) {
  std::map<int, std::vector<std::vector<int>>> visits;
  for (const kernels::Tile& tile : tiles.tiles) {
    std::vector<int> visit = {tile.queries.length, tile.queries.index, tile.queries.position,
                              tile.resume, tile.finish};
    for (const auto& keys : std::span(tiles.spans).subspan(tile.first_span, tile.span_count)) {
      visit.insert(visit.end(), {keys.row, keys.length, keys.position});
    }
    visits[tile.queries.row].push_back(visit);
  }
  return visits;
}

TEST(Pacing, EveryKernelSeesTheSameTilesInSlices) {
  int cut = 0;
  for (uint64_t seed = 0; seed < 200; ++seed) {
    Job job = RandomJob(seed);
    for (auto* lengths : {&job.spec.lengths, &job.spec.kv_lengths}) {
      for (int64_t& length : *lengths) length *= 97;
    }
    job.spec.dense_bias.reset();
    ASSERT_OK_AND_ASSIGN(const ValidSpec spec, ValidSpec::From(job.spec));
    const internal::Layout layout = ChooseLayout(spec, job.ranks, job.strategy);
    const kernels::BlockSchedule whole = MakePlan(spec, layout, 0).schedule;
    const internal::SlicedSchedule slices =
        internal::CutIntoSlices(whole, spec.mask(), {1e5, 500, 768});
    ASSERT_EQ(slices.step_starts.size(), whole.steps.size() + 1);
    cut += slices.schedule.queries.size() > whole.queries.size();
    for (const int rows : {64, 128, 192, 256, 384}) {
      const kernels::TileSchedule before = CutIntoTiles(whole, spec.mask(), rows);
      const kernels::TileSchedule after = CutIntoTiles(slices.schedule, spec.mask(), rows);
      ASSERT_EQ(VisitsOf(after), VisitsOf(before)) << Describe(job);
      EXPECT_EQ(after.slots, before.slots);
      for (size_t step = 0; step <= whole.steps.size(); ++step) {
        EXPECT_EQ(after.step_starts[slices.step_starts[step]], before.step_starts[step]);
      }
    }
  }
  EXPECT_GT(cut, 20);
}

TEST(Pacing, ASliceOfAGpuHasFiftyTilesForEachProcessor) {
  const kernels::AttentionProblem problem = {.heads = 12, .head_size = 64, .v_head_size = 64};
  const internal::SliceSize size =
      internal::SliceSizeFor({.kind = DeviceKind::kCuda, .processors = 132}, problem, 1e12);
  const kernels::BlockSchedule whole = {{{.length = 1 << 20}}, {{{0, {{.length = 1 << 20}}}}}};
  const internal::SlicedSchedule slices = internal::CutIntoSlices(whole, {}, size);
  EXPECT_EQ(slices.pairs.size(), 9);
  for (const kernels::QuerySegment& queries : slices.schedule.queries) {
    EXPECT_GE(queries.length / 192 * problem.heads, 50 * 132);
  }
}

}  // namespace
}  // namespace ringattn::test
