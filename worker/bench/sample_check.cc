#include "worker/bench/sample_check.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <thread>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "kernels/convert.h"
#include "kernels/cpu/parallel.h"
#include "kernels/random.h"
#include "ringattn/plan/kept_blocks.h"
#include "ringattn/plan/plan.h"
#include "ringattn/plan/problem.h"

namespace ringattn::worker {
namespace {

using internal::Layout;
using internal::ValidSpec;

constexpr int64_t kRowsPerSample = 16;
constexpr int kMaxThreads = 16;
constexpr int64_t kMaxHeadBytes = kernels::kMaxHeadSize * sizeof(float);

// Consecutive keys, in rows (row + i) % shard_rows of a rank's K and V.
struct KeyRun {
  int rank;
  int64_t shard_rows;
  int64_t row;
  int64_t position;
  int64_t length;
};

std::vector<KeyRun> KeysOfSequence(const ValidSpec& spec, const Layout& layout, int64_t sequence) {
  std::vector<KeyRun> runs;
  for (int rank = 0; rank < layout.mesh.ranks(); ++rank) {
    const std::vector<TokenRange> shard = ShardOf(spec, internal::Side::kKey, layout, rank);
    for (const TokenRange& range : shard) {
      if (range.sequence != sequence) continue;
      runs.push_back({rank, internal::CountRows(shard), range.row, range.position, range.length});
    }
  }
  return runs;
}

std::vector<KeyRun> KeysSentToSelf(const ValidSpec& spec, const Layout& layout, int rank,
                                   int query_range) {
  const internal::Plan plan = MakePlan(spec, layout, rank / layout.mesh.head_groups);
  const int64_t own_rows = internal::CountRows(ShardOf(spec, internal::Side::kKey, layout, rank));
  std::vector<KeyRun> runs;
  for (const std::vector<kernels::Block>& step : plan.schedule.steps) {
    for (const kernels::Block& block : step) {
      if (block.queries != query_range) continue;
      for (const kernels::KeySegment& keys : block.keys) {
        runs.push_back({rank, own_rows, keys.row, keys.position, keys.length});
      }
    }
  }
  return runs;
}

// Fills `values` with head `index` of an input, counting heads through all its rows.
void Regenerate(DType dtype, uint64_t seed, int64_t index, std::vector<float>& values) {
  const int64_t size = std::ssize(values);
  for (int64_t i = 0; i < size; ++i) values[i] = kernels::NormalAt(seed, index * size + i);
  alignas(float) std::array<std::byte, kMaxHeadBytes> rounded;
  kernels::FromFloat(dtype, values.data(), rounded.data(), size);
  kernels::ToFloat(dtype, rounded.data(), values.data(), size);
}

// One query of one head. Normal inputs keep scores small, but a bias may not, hence the maximum.
struct SampledQuery {
  int64_t row;
  int64_t index;
  int64_t position;
  std::vector<float> q;
  std::vector<double> sum;
  double weight = 0;
  double top = -HUGE_VAL;

  // `v` is the sum of values whose weights, relative to exp(score), add up to `count`.
  template <typename T>
  void Add(double score, const std::vector<T>& v, double count = 1) {
    const double new_top = std::max(top, score);
    const double old_factor = std::exp(top - new_top);
    const double factor = std::exp(score - new_top);
    for (size_t i = 0; i < v.size(); ++i) sum[i] = sum[i] * old_factor + v[i] * factor;
    weight = weight * old_factor + count * factor;
    top = new_top;
  }
};

double Score(const ValidSpec& spec, const kernels::Bias& bias, int head, double dot, int64_t r) {
  double score = dot / (std::sqrt(spec->head_size) * spec->q_scaling);
  if (spec->softcap > 0) score = spec->softcap * std::tanh(score / spec->softcap);
  if (bias.kind == kernels::BiasKind::kAlibi) {
    score -= bias.table[head] * static_cast<double>(std::abs(r));
  } else if (bias.kind == kernels::BiasKind::kByOffset) {
    const int64_t radius = bias.radius;
    score += bias.table[head * (2 * radius + 1) + std::clamp(r, -radius, radius) + radius];
  }
  return score;
}

// Takes every `parts`th key of each run, from key `part` on.
void AttendPart(const ValidSpec& spec, int head, const std::vector<KeyRun>& runs, int64_t part,
                int parts, std::vector<SampledQuery>& queries) {
  const kernels::AttentionProblem problem =
      MakeProblem(spec, internal::HeadFormat(spec, DeviceKind::kCpu), {0, spec->heads});
  const internal::KeptBlocks* const kept = spec.kept_blocks().get();
  const auto sees = [&](const SampledQuery& query, int64_t position) {
    const int64_t r = position - query.position;
    return -problem.mask.left <= r && r <= problem.mask.right &&
           (kept == nullptr || kept->Keeps(head, query.index, position));
  };
  std::vector<float> k(spec->head_size);
  std::vector<float> v(spec->v_head_size);
  for (const KeyRun& run : runs) {
    for (int64_t i = part; i < run.length; i += parts) {
      const int64_t position = run.position + i;
      bool loaded = false;
      for (SampledQuery& query : queries) {
        if (!sees(query, position)) continue;
        if (!std::exchange(loaded, true)) {
          const int64_t index =
              (run.row + i) % run.shard_rows * spec->kv_heads + problem.KvHead(head);
          Regenerate(spec->dtype, SeedOf(Input::kK, run.rank), index, k);
          Regenerate(spec->dtype, SeedOf(Input::kV, run.rank), index, v);
        }
        const double dot = std::inner_product(k.begin(), k.end(), query.q.begin(), 0.0,
                                              std::plus<>(), std::multiplies<double>());
        query.Add(Score(spec, problem.bias, head, dot, position - query.position), v);
      }
    }
  }
}

// On one thread, a long sequence takes longer to check than to time.
void Attend(const ValidSpec& spec, int head, const std::vector<KeyRun>& runs,
            std::vector<SampledQuery>& queries) {
  const int parts = std::clamp<int>(std::thread::hardware_concurrency(), 1, kMaxThreads);
  std::vector<std::vector<SampledQuery>> partial(parts, queries);
  kernels::cpu::ParallelFor(parts, parts, [&](int64_t part, int) {
    AttendPart(spec, head, runs, part, parts, partial[part]);
  });
  for (const std::vector<SampledQuery>& seen : partial) {
    for (size_t i = 0; i < queries.size(); ++i) {
      if (seen[i].weight > 0) queries[i].Add(seen[i].top, seen[i].sum, seen[i].weight);
    }
  }
}

// Rows spread evenly over a range, with both of its ends.
std::vector<SampledQuery> SampleQueries(const ValidSpec& spec, int rank, const TokenRange& range,
                                        int head) {
  const int64_t count = std::min(kRowsPerSample, range.length);
  const int64_t shift = spec->kv_lengths[range.sequence] - spec->lengths[range.sequence];
  std::vector<SampledQuery> queries;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t offset = i * (range.length - 1) / std::max<int64_t>(count - 1, 1);
    queries.push_back({range.row + offset, range.position + offset, range.position + offset + shift,
                       std::vector<float>(spec->head_size),
                       std::vector<double>(spec->v_head_size)});
    Regenerate(spec->dtype, SeedOf(Input::kQ, rank), queries.back().row * spec->heads + head,
               queries.back().q);
  }
  return queries;
}

}  // namespace

absl::StatusOr<double> SampleError(kernels::Device& device, const ValidSpec& spec,
                                   const Layout& layout, int rank, bool ring_share,
                                   const kernels::Buffer& out) {
  const std::vector<TokenRange> shard = ShardOf(spec, internal::Side::kQuery, layout, rank);
  if (shard.empty()) return 0.0;
  const int64_t head_bytes = spec->v_head_size * SizeOf(spec->dtype);
  alignas(float) std::array<std::byte, kMaxHeadBytes> stored;
  std::vector<float> got(spec->v_head_size);
  double error = 0;
  double norm = 0;
  // The first head of the first range, and the last head of the last. A ring share computes
  // only the heads of its own group.
  const internal::HeadRange heads =
      ring_share ? HeadsOfGroup(spec, layout, rank % layout.mesh.head_groups).query
                 : internal::HeadRange{0, spec->heads};
  const std::pair<int, int> samples[] = {{0, heads.first},
                                         {shard.size() - 1, heads.first + heads.count - 1}};
  for (const auto& [range, head] : samples) {
    std::vector<SampledQuery> queries = SampleQueries(spec, rank, shard[range], head);
    Attend(spec, head,
           ring_share ? KeysSentToSelf(spec, layout, rank, range)
                      : KeysOfSequence(spec, layout, shard[range].sequence),
           queries);
    for (const SampledQuery& query : queries) {
      RETURN_IF_ERROR(device.Download(
          stored.data(), out.data() + (query.row * spec->heads + head) * head_bytes, head_bytes));
      kernels::ToFloat(spec->dtype, stored.data(), got.data(), std::ssize(got));
      for (size_t i = 0; i < got.size(); ++i) {
        const double want = query.weight > 0 ? query.sum[i] / query.weight : 0;
        error += (got[i] - want) * (got[i] - want);
        norm += want * want;
      }
    }
  }
  return std::sqrt(norm > 0 ? error / norm : error);
}

}  // namespace ringattn::worker
