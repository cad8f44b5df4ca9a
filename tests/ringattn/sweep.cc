#include "tests/ringattn/sweep.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/arithmetic.h"
#include "kernels/convert.h"
#include "ringattn/context_executor.h"
#include "ringattn/executor.h"
#include "ringattn/plan/kept_blocks.h"
#include "ringattn/plan/sage_policy.h"
#include "ringattn/plan/workspace.h"
#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

using internal::ValidSpec;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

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

void AddOffsets(const AttentionSpec& spec, int size, std::vector<float>& values) {
  const int64_t width =
      values.size() /
      std::max<int64_t>(std::reduce(spec.kv_lengths.begin(), spec.kv_lengths.end()), 1);
  auto value = values.begin();
  for (size_t sequence = 0; sequence < spec.kv_lengths.size(); ++sequence) {
    const int64_t length = spec.kv_lengths[sequence];
    for (int64_t i = 0; i < length * width; ++i, ++value) {
      const float offset = (sequence + i % width / size) % 2 == 0 ? 7 : -9;
      if (i % width % size % 11 == 0) *value += offset + 1.0F * i / (length * width);
    }
  }
  std::vector<uint16_t> rounded(values.size());
  kernels::FromFloat(spec.dtype, values.data(), rounded.data(), std::ssize(values));
  kernels::ToFloat(spec.dtype, rounded.data(), values.data(), std::ssize(values));
}

Inputs MakeInputs(const Job& job) {
  Inputs inputs = RandomInputs(job.spec, 1);
  if (job.values == Values::kOffsetK) AddOffsets(job.spec, job.spec.head_size, inputs.k);
  if (job.values == Values::kOffsetV) AddOffsets(job.spec, job.spec.v_head_size, inputs.v);
  if (job.values == Values::kCounted) {
    std::ranges::fill(inputs.q, 0);
    for (float& value : inputs.v) value = std::clamp(std::round(value), -1.0F, 1.0F);
  }
  return inputs;
}

// One rank's rows of a packed tensor, on its device. Whatever is not data is NaN.
class ShardTensor {
 public:
  ShardTensor(kernels::Device& device, DType dtype, std::span<const int64_t> lengths,
              std::span<const TokenRange> shard, int64_t width, bool strided)
      : device_(device),
        dtype_(dtype),
        width_(width),
        stride_(strided ? RoundUp(width, 8) + 8 : width) {
    std::vector<int64_t> starts(lengths.size());
    std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), int64_t{0});
    for (const TokenRange& range : shard) {
      for (int64_t i = 0; i < range.length; ++i) {
        tokens_.push_back(starts[range.sequence] + range.position + i);
      }
    }
  }

  void* data() const { return buffer_.data(); }
  int64_t stride() const { return stride_; }

  // With no `whole`, it is all NaN.
  absl::Status Upload(std::span<const float> whole = {}) {
    if (tokens_.empty()) return absl::OkStatus();
    std::vector<float> values(tokens_.size() * stride_, kNan);
    for (size_t row = 0; row < tokens_.size() && !whole.empty(); ++row) {
      std::copy_n(&whole[tokens_[row] * width_], width_, &values[row * stride_]);
    }
    std::vector<std::byte> bytes(values.size() * SizeOf(dtype_));
    kernels::FromFloat(dtype_, values.data(), bytes.data(), std::ssize(values));
    ASSIGN_OR_RETURN(buffer_, device_.AllocateFrom<std::byte>(bytes));
    return absl::OkStatus();
  }

  absl::Status Download(std::span<float> whole) {
    if (tokens_.empty()) return absl::OkStatus();
    std::vector<float> values(tokens_.size() * stride_);
    std::vector<std::byte> bytes(values.size() * SizeOf(dtype_));
    RETURN_IF_ERROR(device_.Download(bytes.data(), data(), std::ssize(bytes)));
    kernels::ToFloat(dtype_, bytes.data(), values.data(), std::ssize(values));
    for (size_t row = 0; row < tokens_.size(); ++row) {
      const float* first = &values[row * stride_];
      std::copy_n(first, width_, &whole[tokens_[row] * width_]);
      if (!std::all_of(first + width_, first + stride_, [](float x) { return std::isnan(x); })) {
        return absl::InternalError("the gap after a row was written");
      }
    }
    return absl::OkStatus();
  }

 private:
  kernels::Device& device_;
  const DType dtype_;
  const int64_t width_;
  const int64_t stride_;
  std::vector<int64_t> tokens_;  // By row.
  kernels::Buffer buffer_;
};

struct Results {
  std::vector<float> out, lse;
};

absl::StatusOr<kernels::Buffer> UploadDenseBias(kernels::Device& device, const AttentionSpec& spec,
                                                std::span<const float> values) {
  if (values.empty()) return kernels::Buffer();
  std::vector<std::byte> bytes(values.size() * SizeOf(spec.dense_bias->dtype));
  kernels::FromFloat(spec.dense_bias->dtype, values.data(), bytes.data(), std::ssize(values));
  return device.AllocateFrom<std::byte>(bytes);
}

absl::Status RunPasses(kernels::Device& device, const internal::Group& group, ShardTensor& out,
                       ShardTensor& lse, std::span<Results> passes,
                       const std::function<absl::Status()>& run) {
  for (Results& results : passes) {
    RETURN_IF_ERROR(out.Upload());
    RETURN_IF_ERROR(lse.Upload());
    // A pass allocates nothing, so it needs no budget.
    ASSIGN_OR_RETURN(const kernels::Buffer rest,
                     device.Charge(device.memory_budget() - device.allocated_bytes()));
    RETURN_IF_ERROR(run());
    RETURN_IF_ERROR(Drain(device, group));
    RETURN_IF_ERROR(out.Download(results.out));
    RETURN_IF_ERROR(lse.Download(results.lse));
  }
  return absl::OkStatus();
}

absl::Status RunRank(kernels::Device& device, const internal::Group& group, const Job& job,
                     KernelKind kernel, const Inputs& inputs, std::span<Results> passes) {
  AttentionSpec given = job.spec;
  kernels::Buffer late_mask;
  if (job.late_mask) {
    const auto kept = std::exchange(given.block_mask->kept, nullptr);
    ASSIGN_OR_RETURN(late_mask, device.AllocateFrom<uint8_t>(*kept));
  }
  ASSIGN_OR_RETURN(const ValidSpec spec, ValidSpec::From(std::move(given)));
  internal::Layout layout = ChooseLayout(spec, job.ranks, job.strategy);
  layout.head_chunks = job.head_chunks;
  if (job.shards) {
    ASSIGN_OR_RETURN(layout.shards, CheckShards(spec, job.ranks, *job.shards));
  }
  const int64_t before = device.allocated_bytes();
  kernels::LentMemory lent;
  device.CarveWorkspaceFrom(job.lent ? &lent : nullptr);
  auto created = internal::Executor::Create(device, group, spec, layout,
                                            {.kernel = kernel, .strided = job.strided});
  device.CarveWorkspaceFrom(nullptr);
  ASSIGN_OR_RETURN(const auto executor, std::move(created));
  EXPECT_LE(device.allocated_bytes() - before + lent.bytes,
            ExecutorBytes(spec, layout, group.rank, job.strided));
  ASSIGN_OR_RETURN(const kernels::Buffer workspaces, device.Allocate(lent.bytes * passes.size()));
  RETURN_IF_ERROR(device.Fill(workspaces.data(), 0xFF, workspaces.size()));

  const auto queries = ShardOf(spec, internal::Side::kQuery, layout, group.rank);
  const auto keys = ShardOf(spec, internal::Side::kKey, layout, group.rank);
  const auto by_query = [&](DType dtype, int size, bool strided) {
    return ShardTensor(device, dtype, spec->lengths, queries, spec->heads * size, strided);
  };
  const auto by_key = [&](int size) {
    return ShardTensor(device, spec->dtype, spec->kv_lengths, keys, spec->kv_heads * size,
                       job.strided);
  };
  ShardTensor q = by_query(spec->dtype, spec->head_size, job.strided);
  ShardTensor k = by_key(spec->head_size);
  ShardTensor v = by_key(spec->v_head_size);
  ShardTensor out = by_query(spec->dtype, spec->v_head_size, job.strided);
  ShardTensor lse = by_query(DType::kF32, 1, false);
  RETURN_IF_ERROR(q.Upload(inputs.q));
  RETURN_IF_ERROR(k.Upload(inputs.k));
  RETURN_IF_ERROR(v.Upload(inputs.v));
  ASSIGN_OR_RETURN(const kernels::Buffer bias, UploadDenseBias(device, *spec, inputs.dense_bias));

  int pass = 0;
  return RunPasses(device, group, out, lse, passes, [&] {
    lent.data = workspaces.data() + pass++ * lent.bytes;
    return executor->Run({.q = {q.data(), q.stride()},
                          .k = {k.data(), k.stride()},
                          .v = {v.data(), v.stride()},
                          .out = {out.data(), out.stride()},
                          .lse = job.wants_lse ? static_cast<float*>(lse.data()) : nullptr,
                          .dense_bias = bias.data(),
                          .block_mask = late_mask.data<uint8_t>()});
  });
}

// Writes the rank's share of the tokens from `begin` up to `end`, which is NaN without `inputs`.
absl::Status Append(kernels::Device& device, const ValidSpec& spec, const Inputs& inputs,
                    internal::KeyStore& store, int rank, int64_t begin, int64_t end) {
  std::vector<TokenRange> own;
  for (int64_t token = begin; token < end; ++token) {
    if (store.paging().RankOf(token) == rank) own.push_back({.position = token, .length = 1});
  }
  const int64_t heads = spec->kv_heads;
  ShardTensor k(device, spec->dtype, spec->kv_lengths, own, heads * spec->head_size, false);
  ShardTensor v(device, spec->dtype, spec->kv_lengths, own, heads * spec->v_head_size, false);
  RETURN_IF_ERROR(k.Upload(inputs.k));
  RETURN_IF_ERROR(v.Upload(inputs.v));
  return store.Write(store.RowsOf(begin, end), k.data(), v.data());
}

absl::Status RunContextRank(kernels::Device& device, const internal::Group& group, const Job& job,
                            KernelKind kernel, const Inputs& inputs, std::span<Results> passes) {
  ASSIGN_OR_RETURN(const ValidSpec spec, ValidSpec::From(job.spec));
  const int64_t tokens = spec->kv_lengths[0];
  AttentionSpec full = {.dtype = spec->dtype,
                        .heads = spec->kv_heads,
                        .head_size = spec->head_size,
                        .v_head_size = spec->v_head_size,
                        .lengths = {tokens + tokens / 3 + 1}};
  ASSIGN_OR_RETURN(const ValidSpec shape, ValidSpec::From(std::move(full)));
  ASSIGN_OR_RETURN(auto store, internal::KeyStore::Create(device, shape, job.ranks, group.rank));
  RETURN_IF_ERROR(Append(device, spec, {}, store, group.rank, 0, shape->lengths[0]));
  RETURN_IF_ERROR(Append(device, spec, inputs, store, group.rank, 0, tokens / 3));
  RETURN_IF_ERROR(Append(device, spec, inputs, store, group.rank, tokens / 3, tokens));

  const int64_t before = device.allocated_bytes();
  const internal::ContextPlan plan = PlanContext(spec, store.paging(), group.rank);
  ASSIGN_OR_RETURN(const auto executor,
                   internal::ContextExecutor::Create(device, group, spec, plan,
                                                     {kernel, job.context_processors.value_or(0)}));
  EXPECT_LE(device.allocated_bytes() - before,
            ContextExecutorBytes(spec, plan, device.info().kind));

  const auto rows = ShardOf(spec->lengths, internal::QueryLayout(job.ranks), group.rank);
  const int64_t heads = spec->heads;
  ShardTensor q(device, spec->dtype, spec->lengths, rows, heads * spec->head_size, false);
  ShardTensor out(device, spec->dtype, spec->lengths, rows, heads * spec->v_head_size, false);
  ShardTensor lse(device, DType::kF32, spec->lengths, rows, heads, false);
  ASSIGN_OR_RETURN(const kernels::Buffer bias, UploadDenseBias(device, *spec, inputs.dense_bias));
  RETURN_IF_ERROR(q.Upload(inputs.q));
  return RunPasses(device, group, out, lse, passes, [&] {
    return executor->Run({.q = {q.data()},
                          .out = {out.data()},
                          .lse = static_cast<float*>(lse.data()),
                          .dense_bias = bias.data()},
                         store.Read(tokens));
  });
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

void ExpectCorrect(Cluster& cluster, const Job& job, KernelKind kernel) {
  SCOPED_TRACE(Describe(job));
  const Inputs inputs = MakeInputs(job);
  const Expected expected = ReferenceAttention(job.spec, inputs);
  std::vector<Results> passes(
      2, {std::vector(expected.out.size(), kNan), std::vector(expected.lse.size(), kNan)});
  ASSERT_OK(cluster.Run(job.ranks, [&](kernels::Device& device, const internal::Group& group) {
    return (job.context_processors ? RunContextRank : RunRank)(device, group, job, kernel, inputs,
                                                               passes);
  }));
  const bool rounded = job.spec.sage && job.values != Values::kCounted;
  EXPECT_LE(RelativeError(passes[0].out, expected.out),
            rounded ? kSageTolerance : Tolerance(job.spec.dtype));
  EXPECT_TRUE(passes[0].out == passes[1].out);
  if (!job.wants_lse) return;
  EXPECT_LE(LseError(passes[0].lse, expected.lse), rounded ? kSageLseTolerance : kLseTolerance);
  EXPECT_TRUE(passes[0].lse == passes[1].lse);
}

void ExpectCorrectSweep(Cluster& cluster, KernelKind kernel, uint64_t first, int count,
                        Job (*make)(uint64_t seed)) {
  for (uint64_t seed = first; seed < first + count && !testing::Test::HasFatalFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed, ", kernel ", std::string(Name(kernel))));
    ExpectCorrect(cluster, make(seed), kernel);
  }
}

}  // namespace ringattn::test
