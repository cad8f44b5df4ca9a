#include "tests/ringattn/sweep.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/arithmetic.h"
#include "kernels/convert.h"
#include "ringattn/context_executor.h"
#include "ringattn/executor.h"
#include "ringattn/plan/workspace.h"
#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

using internal::ValidSpec;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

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

}  // namespace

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
