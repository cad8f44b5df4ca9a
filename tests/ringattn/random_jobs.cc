#include "tests/ringattn/random_jobs.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "ringattn/plan/kept_blocks.h"
#include "ringattn/plan/sage_policy.h"
#include "ringattn/plan/sharding.h"
#include "tests/support/reference.h"

namespace ringattn::test {
namespace {

using internal::ValidSpec;

class Dice {
 public:
  explicit Dice(uint64_t seed) : bits_(seed) {}

  int Between(int low, int high) { return low + static_cast<int>(bits_() % (high - low + 1)); }
  bool OneIn(int count) { return Between(1, count) == 1; }

  template <typename T>
  T Pick(std::initializer_list<T> values) {
    return values.begin()[bits_() % values.size()];
  }

 private:
  std::mt19937_64 bits_;
};

int RandomHeadSize(Dice& dice) {
  return dice.OneIn(3) ? dice.Between(1, 256) : dice.Pick({8, 32, 64, 72, 80, 96, 128, 192, 256});
}

std::vector<int64_t> RandomLengths(Dice& dice, int count) {
  std::vector<int64_t> lengths(count);
  for (int64_t& length : lengths) {
    length = dice.Between(0, count > 4 ? 12 : dice.Pick({0, 7, 60, 200, 200, 600}));
  }
  return lengths;
}

void AddRandomBias(Dice& dice, AttentionSpec& spec) {
  const int kind = dice.Between(0, 5);
  if (kind == 0) {
    for (int head = 1; head <= spec.heads; ++head) {
      spec.alibi_slopes.push_back(std::exp2(-8.0F * head / spec.heads));
    }
  } else if (kind == 1) {
    const int buckets = dice.Pick({4, 9, 32});
    spec.bucketed_bias = {buckets, dice.Pick({17, 128, 100000}),
                          RandomValues(DType::kF32, spec.heads * buckets, dice.Between(0, 999))};
  } else if (kind == 2) {
    spec.dense_bias = {
        dice.Pick({DType::kF32, spec.dtype}),
        *std::max_element(spec.lengths.begin(), spec.lengths.end()) + dice.Between(0, 2),
        *std::max_element(spec.kv_lengths.begin(), spec.kv_lengths.end()) + dice.Between(0, 2)};
  }
}

AttentionSpec RandomSpec(Dice& dice) {
  AttentionSpec spec = {.dtype = dice.Pick({DType::kF32, DType::kF16, DType::kBF16})};
  spec.kv_heads = dice.Between(1, 4);
  spec.heads = spec.kv_heads * dice.Pick({1, 1, 2, 3});
  spec.head_size = RandomHeadSize(dice);
  spec.v_head_size = dice.OneIn(4) ? RandomHeadSize(dice) : spec.head_size;
  const int sequences = dice.Pick({1, 1, 2, 4, 30});
  spec.lengths = RandomLengths(dice, sequences);
  spec.kv_lengths = dice.OneIn(3) ? RandomLengths(dice, sequences) : spec.lengths;
  spec.q_scaling = dice.Pick({1.0F, 1.0F, 0.5F, 2.0F});
  spec.softcap = dice.Pick({0.0F, 0.0F, 0.0F, 2.0F, 30.0F});
  spec.causal = dice.OneIn(2);
  if (dice.OneIn(3)) spec.window = {dice.Pick({0, 3, 40, 150, 9999}), dice.Pick({0, 5, 64, 9999})};
  AddRandomBias(dice, spec);
  return spec;
}

// Enough results for their rounding errors to average out, and little enough work for a test.
bool IsWorthRunning(const AttentionSpec& spec) {
  int64_t rows = 0;
  int64_t pairs = 0;
  for (size_t i = 0; i < spec.lengths.size(); ++i) {
    rows += std::min(spec.lengths[i], spec.kv_lengths[i]);
    pairs += spec.lengths[i] * spec.kv_lengths[i];
  }
  return rows * spec.heads >= 40 && rows * spec.heads * spec.v_head_size >= 2000 &&
         pairs * spec.heads * (spec.head_size + spec.v_head_size) < 100'000'000;
}

// Runs of any length, on any of the first few ranks.
std::vector<std::vector<TokenRange>> RandomShards(Dice& dice, std::span<const int64_t> lengths,
                                                  int ranks) {
  std::vector<std::vector<TokenRange>> shards(ranks);
  const int last = dice.OneIn(3) ? dice.Between(0, ranks - 1) : ranks - 1;
  const int longest = dice.Pick({5, 60, 300});
  for (int64_t sequence = 0; sequence < std::ssize(lengths); ++sequence) {
    for (int64_t position = 0; position < lengths[sequence];) {
      std::vector<TokenRange>& shard = shards[dice.Between(0, last)];
      const int64_t length =
          std::min<int64_t>(dice.Between(1, longest), lengths[sequence] - position);
      shard.push_back({sequence, position, length, internal::CountRows(shard)});
      position += length;
    }
  }
  return shards;
}

Job AsACallerRunsIt(Job job, uint64_t seed) {
  Dice dice(seed + 1000);
  job.lent = true;
  job.head_chunks = dice.Between(1, 5);
  if (dice.OneIn(2)) {
    job.strategy = Strategy::kUlysses;
    job.ranks = dice.Between(2, 3);
  }
  if (dice.OneIn(4)) return job;
  job.shards = {RandomShards(dice, job.spec.lengths, job.ranks),
                RandomShards(dice, job.spec.kv_lengths, job.ranks)};
  return job;
}

// Draws jobs until one is long enough for several blocks, and its mask leaves enough to judge.
Job WithBlockMask(Job (*make)(uint64_t seed), uint64_t seed) {
  constexpr Strategy kStrategies[] = {Strategy::kRing, Strategy::kUlysses, Strategy::kHybrid};
  Dice dice(seed + 2000);
  for (uint64_t draw = seed << 16;; ++draw) {
    Job job = make(draw);
    AttentionSpec& spec = job.spec;
    const int scale = dice.Pick({1, 2, 3});
    for (auto* lengths : {&spec.lengths, &spec.kv_lengths}) {
      for (int64_t& length : *lengths) length *= scale;
    }
    if (spec.dense_bias)
      spec.dense_bias = {spec.dense_bias->dtype, spec.dense_bias->queries * scale,
                         spec.dense_bias->keys * scale};
    if (std::min(std::ranges::max(spec.lengths), std::ranges::max(spec.kv_lengths)) < 150 ||
        !IsWorthRunning(spec))
      continue;

    BlockMask mask = RandomBlockMask(spec, dice.Pick({64, 64, 128}), dice.OneIn(3) ? 1 : spec.heads,
                                     dice.Pick({0.2, 0.5, 0.9}), draw);
    std::vector<uint8_t> kept = *mask.kept;
    for (int64_t row = 0; row < mask.heads * mask.query_blocks; ++row) {
      const bool sparse_head = row / mask.query_blocks % 3 == 1;
      if (dice.OneIn(sparse_head ? 2 : 8))
        std::fill_n(&kept[row * mask.key_blocks], mask.key_blocks, 0);
    }
    mask.kept = std::make_shared<const std::vector<uint8_t>>(std::move(kept));
    spec.block_mask = mask;
    if (ValidSpec::From(spec)->kept_blocks()->density() < 0.1) continue;

    job.ranks = 1 + static_cast<int>(seed % 5);
    job.strategy = kStrategies[seed % 3];
    job.late_mask = dice.OneIn(3);
    return dice.OneIn(4) ? AsACallerRunsIt(std::move(job), draw) : job;
  }
}

}  // namespace

Job RandomMaskedJob(uint64_t seed) { return WithBlockMask(RandomJob, seed); }
Job RandomMaskedSageJob(uint64_t seed) { return WithBlockMask(RandomSageJob, seed); }

Job RandomCallersJob(uint64_t seed) { return AsACallerRunsIt(RandomJob(seed), seed); }
Job RandomCallersSageJob(uint64_t seed) { return AsACallerRunsIt(RandomSageJob(seed), seed); }

Job RandomContextJob(uint64_t seed) {
  Dice dice(seed);
  Job job = {.ranks = dice.Pick({1, 1, 2, 3, kMaxRanks}),
             .context_processors = dice.Pick({1, 7, 132})};
  AttentionSpec& spec = job.spec;
  do {
    spec = RandomSpec(dice);
    spec.lengths.resize(1);
    spec.kv_lengths = {dice.OneIn(3) ? dice.Between(1, 300) : dice.Between(1000, 5000)};
    if (spec.dense_bias) spec.dense_bias->keys = spec.kv_lengths[0];
  } while (!IsWorthRunning(spec));
  return job;
}

Job RandomJob(uint64_t seed) {
  Dice dice(seed);
  Job job = {.ranks = dice.Between(1, kMaxRanks),
             .strategy = dice.Pick(
                 {Strategy::kRing, Strategy::kRing, Strategy::kUlysses, Strategy::kHybrid}),
             .strided = dice.OneIn(3),
             .wants_lse = !dice.OneIn(5)};
  do {
    job.spec = RandomSpec(dice);
  } while (!IsWorthRunning(job.spec));
  return job;
}

Job RandomSageJob(uint64_t seed) {
  Job job = RandomJob(seed);
  Dice dice(~seed);
  job.values = dice.Pick({Values::kNormal, Values::kOffsetK, Values::kOffsetV, Values::kCounted});
  AttentionSpec& spec = job.spec;
  const auto suits = [&] {
    const bool biased = !spec.alibi_slopes.empty() || spec.bucketed_bias || spec.dense_bias;
    return IsWorthRunning(spec) && !internal::SageObstacle(spec, {}, KernelKind::kHopper) &&
           !(biased && job.values == Values::kCounted);
  };
  while (!suits()) spec = RandomSpec(dice);
  spec.sage = dice.Pick({Sage{}, Sage{}, Sage{64, 64, 256}, Sage{64, 32, 32}});
  return job;
}

Job HiddenBucketsJob(uint64_t index) {
  const float hidden = index % 2 == 0 ? -1e9F : std::numeric_limits<float>::lowest();
  const AttentionSpec spec = {.dtype = DType::kF16,
                              .heads = 1,
                              .head_size = 64,
                              .lengths = {900},
                              .kv_lengths = {900},
                              .q_scaling = 0.25};
  Job job = {spec, static_cast<int>(index / 2) + 1};
  job.spec.bucketed_bias = {8, 16, {0, 0, 0, hidden, 0, 0, 0, hidden}};
  return job;
}

Job EmptyJob(uint64_t index) {
  constexpr Strategy kStrategies[] = {Strategy::kRing, Strategy::kUlysses, Strategy::kHybrid};
  constexpr std::pair<int64_t, int64_t> kShapes[] = {{1, 1}, {1, 50}, {50, 1},
                                                     {3, 0}, {0, 3},  {0, 0}};
  static_assert(kEmptyJobs == std::size(kStrategies) * std::size(kShapes));
  const auto [queries, keys] = kShapes[index % std::size(kShapes)];
  const AttentionSpec spec = {.dtype = DType::kF32,
                              .heads = 2,
                              .head_size = 5,
                              .lengths = {queries},
                              .kv_lengths = {keys},
                              .causal = true};
  return {spec, 4, kStrategies[index / std::size(kShapes)]};
}

std::string Describe(const Job& job) {
  const AttentionSpec& spec = job.spec;
  return absl::StrCat(
      std::string(Name(job.strategy)), " on ", job.ranks, ", ", std::string(Name(spec.dtype)),
      ", heads ", spec.heads, "/", spec.kv_heads, ", sizes ", spec.head_size, "/", spec.v_head_size,
      ", lengths ", absl::StrJoin(spec.lengths, ","), "/", absl::StrJoin(spec.kv_lengths, ","),
      ", q_scaling ", spec.q_scaling, ", softcap ", spec.softcap, spec.causal ? ", causal" : "",
      spec.window ? absl::StrCat(", window ", spec.window->left, ",", spec.window->right) : "",
      spec.alibi_slopes.empty() ? "" : ", alibi", spec.bucketed_bias ? ", t5" : "",
      spec.dense_bias ? ", dense" : "", job.strided ? ", strided" : "",
      spec.sage ? absl::StrCat(", sage with V blocks of ", spec.sage->v_block) : "", ", values ",
      static_cast<int>(job.values), ", head chunks ", job.head_chunks,
      job.shards ? ", own shards" : "",
      spec.block_mask ? absl::StrCat(", blocks of ", spec.block_mask->block_size, " for ",
                                     spec.block_mask->heads, " heads")
                      : "",
      job.late_mask ? ", late" : "");
}

}  // namespace ringattn::test
