#include "ringattn/plan/cost_model.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "kernels/arithmetic.h"
#include "ringattn/plan/kept_blocks.h"
#include "ringattn/plan/plan.h"
#include "ringattn/plan/problem.h"

namespace ringattn::internal {
namespace {

// What it takes to gather several ranks for a job, and keep them in step.
constexpr double kCoordinationSeconds = 1e-3;
// Below this share of one rank's efficiency, more ranks are better spent on other jobs.
constexpr double kLeastEfficiency = 0.7;
// Measured rates are noisy, and the ring needs the least memory.
constexpr double kRingAdvantage = 1.05;
// Of 8-bit attention, against the 16-bit rate that ranks measure. See docs/sage.md.
constexpr double kSageSpeed = 1.4;
// A caller's shards may lie in many runs, each with messages of its own. An assumption.
constexpr int64_t kRunsPerLatency = 4;

double FlopsOf(const Hardware& hardware, DType dtype) {
  return dtype == DType::kF32 ? hardware.f32_flops : hardware.flops;
}

// Each head's work over the mean head's, in the layout's order of heads.
std::vector<double> WeighHeads(const ValidSpec& spec, const Layout& layout) {
  std::vector<double> weights(spec->heads, 1);
  const KeptBlocks* const kept = spec.kept_blocks().get();
  if (kept == nullptr) return weights;
  for (int place = 0; place < spec->heads; ++place) {
    weights[place] = kept->BlocksOfHead(layout.HeadAt(place));
  }
  const double total = std::max(std::reduce(weights.begin(), weights.end()), 1.0);
  for (double& weight : weights) weight = weight * spec->heads / total;
  return weights;
}

class Estimator {
 public:
  Estimator(const ValidSpec& spec, const Hardware& hardware, const Layout& layout)
      : spec_(spec),
        hardware_(hardware),
        mesh_(layout.mesh),
        loads_(SurveySteps(spec, layout)),
        head_weights_(WeighHeads(spec, layout)) {
    chunks_.resize(CountHeadChunks(spec, layout));
    std::pair<double, int> most;
    for (int group = 0; group < mesh_.head_groups; ++group) {
      const GroupHeads heads = HeadsOfGroup(spec, layout, group);
      if (std::pair(Weight(heads.query), heads.kv.count) <= most) continue;
      most = {Weight(heads.query), heads.kv.count};
      chunks_ = ChunksOfGroup(spec, layout, group);
    }
    if (!layout.shards || mesh_.head_groups == 1) return;
    runs_ = std::max<int64_t>(std::ssize(PlaceRows(ShardOf(spec, Side::kKey, layout, 0),
                                                   PositionShard(spec, Side::kKey, layout, 0))),
                              1);
  }

  std::vector<StepCost> Steps() const {
    std::vector<StepCost> steps;
    const int chunks = static_cast<int>(chunks_.size());
    if (mesh_.head_groups > 1) steps.push_back(AllToAll("all-to-all in", BytesIn(0)));
    for (int chunk = 0; chunks > 1 && chunk < chunks; ++chunk) steps.push_back(ChunkStep(chunk));
    for (int step = 0; chunks == 1 && step < std::ssize(loads_); ++step) {
      steps.push_back(RingStep(step));
    }
    if (mesh_.head_groups > 1) steps.push_back(AllToAll("all-to-all out", BytesOut(chunks - 1)));
    return steps;
  }

 private:
  int64_t Bytes(int values) const { return values * SizeOf(spec_->dtype); }

  double Weight(HeadRange heads) const {
    const auto first = head_weights_.begin() + heads.first;
    return std::reduce(first, first + heads.count);
  }

  // What a rank holds of one chunk's inputs, and of its results.
  int64_t BytesIn(int chunk) const {
    if (chunk == std::ssize(chunks_)) return 0;
    const HeadChunk& heads = chunks_[chunk];
    const int64_t keys = heads.brings_kv ? loads_[0].own_keys * heads.kv.count : 0;
    return loads_[0].query_rows * heads.query.count * Bytes(spec_->head_size) +
           keys * Bytes(spec_->head_size + spec_->v_head_size);
  }
  int64_t BytesOut(int chunk) const {
    if (chunk < 0) return 0;
    return loads_[0].query_rows * chunks_[chunk].query.count *
           (Bytes(spec_->v_head_size) + LseBytes(1, 1));
  }

  double ComputeSeconds(int step, int chunk) const {
    return 2 * loads_[step].pairs * Weight(chunks_[chunk].query) *
           (spec_->head_size + spec_->v_head_size) / FlopsOf(hardware_, spec_->dtype) /
           (spec_->sage ? kSageSpeed : 1);
  }

  StepCost ChunkStep(int chunk) const {
    StepCost cost =
        AllToAll(absl::StrCat("head chunk ", chunk), BytesIn(chunk + 1) + BytesOut(chunk - 1));
    cost.compute_seconds = ComputeSeconds(0, chunk);
    cost.seconds = std::max(cost.seconds, cost.compute_seconds + hardware_.latency_seconds);
    return cost;
  }

  StepCost RingStep(int step) const {
    StepCost cost = {.name = absl::StrCat("ring step ", step)};
    cost.compute_seconds = ComputeSeconds(step, 0);
    cost.seconds = cost.compute_seconds;
    if (step + 1 == std::ssize(loads_)) return cost;
    // The slowest link sets a ring's pace.
    const bool crosses = mesh_.ranks() > hardware_.ranks_per_node;
    cost.bytes = loads_[step + 1].key_rows * chunks_[0].kv.count * RingBytesPerKey(spec_);
    cost.transfer_seconds = cost.bytes / (crosses ? hardware_.network_bytes : hardware_.node_bytes);
    cost.seconds = std::max(cost.seconds, cost.transfer_seconds) + hardware_.latency_seconds;
    return cost;
  }

  // Of `held` bytes, an equal part comes from each head group, and one is the rank's own.
  StepCost AllToAll(std::string name, int64_t held) const {
    const int peers = mesh_.head_groups - 1;
    const int near = std::min(peers, hardware_.ranks_per_node - 1);
    const int64_t part = CeilDiv(held, mesh_.head_groups);
    StepCost cost = {.name = std::move(name), .bytes = part * peers};
    if (near > 0) cost.transfer_seconds += part * near / hardware_.node_bytes;
    if (peers > near) cost.transfer_seconds += part * (peers - near) / hardware_.network_bytes;
    cost.seconds =
        cost.transfer_seconds + peers * CeilDiv(runs_, kRunsPerLatency) * hardware_.latency_seconds;
    return cost;
  }

  const ValidSpec& spec_;
  const Hardware& hardware_;
  const Mesh mesh_;
  const std::vector<StepLoad> loads_;
  const std::vector<double> head_weights_;
  std::vector<HeadChunk> chunks_;  // Of the head group with most work.
  int64_t runs_ = 1;               // Of rows, that a rank sends to each peer in an all-to-all.
};

Estimate EstimateLayout(const Workload& work, const Hardware& hardware, const Layout& layout) {
  const int ranks = layout.mesh.ranks();
  Estimate estimate = {layout, Estimator(work.spec, hardware, layout).Steps(),
                       work.other_flops / ranks / FlopsOf(hardware, work.spec->dtype)};
  for (const StepCost& step : estimate.steps) estimate.seconds += work.passes * step.seconds;
  return estimate;
}

}  // namespace

bool CanEstimate(const Hardware& hardware, DType dtype, int ranks) {
  return FlopsOf(hardware, dtype) > 0 &&
         (std::min(ranks, hardware.ranks_per_node) == 1 || hardware.node_bytes > 0) &&
         (ranks <= hardware.ranks_per_node || hardware.network_bytes > 0);
}

std::vector<Estimate> EstimateStrategies(const Workload& work, const Hardware& hardware, int ranks,
                                         Strategy strategy,
                                         const std::shared_ptr<const Shards>& shards) {
  std::vector<Estimate> estimates;
  for (const Strategy candidate : {Strategy::kRing, Strategy::kHybrid, Strategy::kUlysses}) {
    if (strategy != Strategy::kAuto && strategy != candidate) continue;
    const Layout layout = ChooseLayout(work.spec, ranks, candidate, shards);
    if (!estimates.empty() && estimates.back().layout.mesh == layout.mesh) continue;
    estimates.push_back(EstimateLayout(work, hardware, layout));
  }
  std::ranges::stable_sort(estimates, {}, [](const Estimate& estimate) {
    return estimate.seconds / (estimate.layout.mesh.head_groups == 1 ? kRingAdvantage : 1);
  });
  return estimates;
}

std::vector<int> RankCounts(int most) {
  std::vector<int> counts;
  for (int ranks = 1; ranks < most; ranks *= 2) counts.push_back(ranks);
  counts.push_back(most);
  return counts;
}

int ChooseRanks(const Workload& work, const Hardware& hardware, int most, Strategy strategy) {
  const double alone = EstimateStrategies(work, hardware, 1, strategy)[0].seconds;
  int best = 1;
  double best_seconds = alone;
  for (const int ranks : RankCounts(most)) {
    const double limit = std::min(best_seconds, alone / ranks / kLeastEfficiency);
    if (ranks == 1 || alone / ranks + kCoordinationSeconds >= limit) continue;
    const double seconds =
        EstimateStrategies(work, hardware, ranks, strategy)[0].seconds + kCoordinationSeconds;
    if (seconds >= limit) continue;
    best = ranks;
    best_seconds = seconds;
  }
  return best;
}

}  // namespace ringattn::internal
