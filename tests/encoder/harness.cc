#include "tests/encoder/harness.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ringattn/plan/workspace.h"
#include "tests/ringattn/cluster.h"
#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

absl::Status CheckMemory(int64_t used, const encoder::ModelInfo& info,
                         const encoder::PassOptions& options, int rank, int64_t rows) {
  int64_t allowed =
      info.fixed_bytes + info.bytes_per_token * rows +
      info.bytes_per_chunk_token * std::min(rows, info.chunk_tokens) +
      info.bytes_per_sequence * std::ssize(options.lengths) * options.layout.mesh.ranks();
  for (const encoder::LayerKind& kind : info.layer_kinds) {
    AttentionSpec attention = kind.attention;
    attention.lengths = options.lengths;
    if (auto& bias = attention.bucketed_bias) bias->table.resize(attention.heads * bias->buckets);
    ASSIGN_OR_RETURN(const auto spec, internal::ValidSpec::From(attention));
    allowed += internal::ExecutorBytes(spec, options.layout, rank, /*strided=*/true);
  }
  return used <= allowed ? absl::OkStatus() : absl::InternalError("a pass took too much memory");
}

double PoolColumn(const std::vector<double>& values, encoder::Pooling pooling) {
  using enum encoder::Pooling;
  if (pooling == kCls) return values.front();
  if (pooling == kLast) return values.back();
  if (pooling == kMax) return std::ranges::max(values);
  std::vector<double> weights(values.size(), 1);
  if (pooling == kWeightedMean) std::iota(weights.begin(), weights.end(), 1);
  const double total = std::reduce(weights.begin(), weights.end());
  return std::inner_product(values.begin(), values.end(), weights.begin(), 0.0) /
         (pooling == kSqrtMean ? std::sqrt(total) : total);
}

}  // namespace

absl::StatusOr<Encoded> Encode(const std::filesystem::path& folder, const EncodeJob& job) {
  const std::vector<int64_t>& lengths = job.pass.lengths;
  const std::vector<int32_t> ids = RandomIds(lengths);
  std::vector<int64_t> starts(lengths.size());
  std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), int64_t{0});

  const int ranks = job.pass.layout.mesh.ranks();
  std::vector<std::vector<float>> tokens(ids.size());
  std::vector<std::vector<float>> pooled(ranks);
  const auto run_rank = [&](kernels::Device& device, const internal::Group& group) -> absl::Status {
    std::vector<int64_t> own_tokens;
    std::vector<int32_t> own_ids;
    for (const TokenRange& range : internal::ShardOf(lengths, job.pass.layout, group.rank)) {
      for (int64_t i = 0; i < range.length; ++i) {
        own_tokens.push_back(starts[range.sequence] + range.position + i);
        own_ids.push_back(ids[own_tokens.back()]);
      }
    }
    ASSIGN_OR_RETURN(const auto model, encoder::Model::Load(device, folder, job.model));
    const int64_t before = device.allocated_bytes();
    ASSIGN_OR_RETURN(const auto pass, model->Start(group, job.pass, own_ids));
    RETURN_IF_ERROR(CheckMemory(device.allocated_bytes() - before, model->info(), job.pass,
                                group.rank, std::ssize(own_ids)));
    for (int layer = 0; layer < pass->layers(); ++layer) RETURN_IF_ERROR(pass->Advance());
    if (job.pass.pooling != encoder::Pooling::kNone) {
      ASSIGN_OR_RETURN(pooled[group.rank], pass->Pool());
    }
    const int width = model->info().width;
    std::vector<float> rows(own_tokens.size() * width);
    const int64_t half = std::ssize(own_tokens) / 2;
    RETURN_IF_ERROR(pass->ReadHidden(0, std::span(rows).first(half * width)));
    RETURN_IF_ERROR(pass->ReadHidden(half, std::span(rows).subspan(half * width)));
    for (int64_t row = 0; row < std::ssize(own_tokens); ++row) {
      tokens[own_tokens[row]].assign(rows.begin() + row * width, rows.begin() + (row + 1) * width);
    }
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const auto cluster, Cluster::Create(job.device, ranks, std::nullopt));
  RETURN_IF_ERROR(cluster->Run(ranks, run_rank));

  if (std::ranges::count(pooled, pooled[0]) != ranks) {
    return absl::InternalError("the ranks' pooled results differ");
  }
  Encoded encoded = {.pooled = pooled[0]};
  for (const auto& row : tokens)
    encoded.hidden.insert(encoded.hidden.end(), row.begin(), row.end());
  return encoded;
}

std::vector<double> PoolReference(std::span<const double> hidden, std::span<const int64_t> lengths,
                                  encoder::Pooling pooling) {
  const size_t width = hidden.size() / std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
  std::vector<double> pooled;
  for (const int64_t length : lengths) {
    for (size_t column = 0; column < width; ++column) {
      std::vector<double> values(length);
      for (int64_t row = 0; row < length; ++row) values[row] = hidden[row * width + column];
      pooled.push_back(PoolColumn(values, pooling));
    }
    hidden = hidden.subspan(length * width);
  }
  return pooled;
}

void ExpectMatchesReference(const TinyBert& bert, EncodeJob job) {
  const TempFolder folder;
  bert.Save(folder);
  job.model.dtype = job.model.dtype.value_or(DType::kF32);
  ASSERT_OK_AND_ASSIGN(const Encoded got, Encode(folder.path(), job));

  const std::vector<int64_t>& lengths = job.pass.lengths;
  const std::vector<double> want = bert.Reference(RandomIds(lengths), lengths);
  const std::vector<double> want_pooled =
      PoolReference(want, lengths, job.pass.pooling.value_or(encoder::Pooling::kMean));
  ASSERT_EQ(got.hidden.size(), want.size());
  ASSERT_EQ(got.pooled.size(), want_pooled.size());
  EXPECT_LE(RelativeError(got.hidden, want), ModelTolerance(*job.model.dtype));
  EXPECT_LE(RelativeError(got.pooled, want_pooled), ModelTolerance(*job.model.dtype));
}

}  // namespace ringattn::test
