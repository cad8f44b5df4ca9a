#include "tests/support/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "kernels/convert.h"
#include "kernels/random.h"

namespace ringattn::test {
namespace {

AttentionSpec WithDefaults(AttentionSpec spec) {
  if (spec.kv_heads == 0) spec.kv_heads = spec.heads;
  if (spec.v_head_size == 0) spec.v_head_size = spec.head_size;
  if (spec.kv_lengths.empty()) spec.kv_lengths = spec.lengths;
  return spec;
}

int64_t Total(const std::vector<int64_t>& lengths) {
  return std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
}

int64_t Bucket(int64_t offset, const BucketedBias& bias, bool causal) {
  const int64_t side = causal ? bias.buckets : bias.buckets / 2;
  const int64_t first = !causal && offset > 0 ? side : 0;
  const int64_t distance = std::abs(offset);
  const int64_t exact = side / 2;
  if (distance < exact) return first + distance;
  const double spread = std::log(static_cast<double>(distance) / exact) /
                        std::log(static_cast<double>(bias.max_distance) / exact);
  return first + std::min(exact + static_cast<int64_t>(spread * (side - exact) + 1e-9), side - 1);
}

// The score of query i and key j of one sequence, from their product.
double Score(const AttentionSpec& spec, const Inputs& inputs, size_t sequence, int64_t head,
             int64_t i, int64_t j, double product) {
  const int64_t r = j - (i + spec.kv_lengths[sequence] - spec.lengths[sequence]);
  if (spec.causal && r > 0) return -INFINITY;
  if (spec.window && (r < -spec.window->left || r > spec.window->right)) return -INFINITY;
  if (const auto& mask = spec.block_mask) {
    const int64_t row = head % mask->heads * mask->query_blocks + i / mask->block_size;
    const std::vector<uint8_t>& kept = mask->kept ? *mask->kept : inputs.block_mask;
    if (kept.at(row * mask->key_blocks + j / mask->block_size) == 0) return -INFINITY;
  }
  double score = product / (std::sqrt(spec.head_size) * spec.q_scaling);
  if (spec.softcap > 0) score = spec.softcap * std::tanh(score / spec.softcap);
  if (!spec.alibi_slopes.empty()) score -= double{spec.alibi_slopes[head]} * std::abs(r);
  if (const auto& bias = spec.bucketed_bias) {
    score += bias->table[head * bias->buckets + Bucket(r, *bias, spec.causal)];
  }
  if (const auto& bias = spec.dense_bias) {
    score += inputs.dense_bias[(head * bias->queries + i) * bias->keys + j];
  }
  return score;
}

}  // namespace

std::vector<float> RandomValues(DType dtype, int64_t count, uint64_t seed) {
  std::vector<float> values(count);
  std::vector<float> stored(count);
  for (int64_t i = 0; i < count; ++i) values[i] = kernels::NormalAt(seed, i);
  kernels::FromFloat(dtype, values.data(), stored.data(), count);
  kernels::ToFloat(dtype, stored.data(), values.data(), count);
  return values;
}

BlockMask RandomBlockMask(const AttentionSpec& spec, int block_size, int heads, double density,
                          uint64_t seed) {
  const auto blocks = [&](const std::vector<int64_t>& lengths) {
    return (std::ranges::max(lengths) + block_size - 1) / block_size;
  };
  BlockMask mask = {block_size, heads, blocks(spec.lengths), blocks(WithDefaults(spec).kv_lengths)};
  std::vector<uint8_t> kept(heads * mask.query_blocks * mask.key_blocks);
  std::mt19937_64 random(seed);
  std::bernoulli_distribution keeps(density);
  for (uint8_t& block : kept) block = keeps(random) ? 1 + random() % 255 : 0;
  mask.kept = std::make_shared<const std::vector<uint8_t>>(std::move(kept));
  return mask;
}

Inputs RandomInputs(const AttentionSpec& spec, uint64_t seed) {
  const AttentionSpec full = WithDefaults(spec);
  const int64_t key_heads = Total(full.kv_lengths) * full.kv_heads;
  const DenseBias bias = full.dense_bias.value_or(DenseBias{});
  return {RandomValues(full.dtype, Total(full.lengths) * full.heads * full.head_size, 4 * seed),
          RandomValues(full.dtype, key_heads * full.head_size, 4 * seed + 1),
          RandomValues(full.dtype, key_heads * full.v_head_size, 4 * seed + 2),
          RandomValues(bias.dtype, full.heads * bias.queries * bias.keys, 4 * seed + 3)};
}

Expected ReferenceAttention(const AttentionSpec& spec, const Inputs& inputs) {
  const AttentionSpec full = WithDefaults(spec);
  const int64_t size = full.head_size;
  const int64_t v_size = full.v_head_size;
  Expected expected;
  expected.lse.assign(Total(full.lengths) * full.heads, -INFINITY);
  expected.out.assign(expected.lse.size() * v_size, 0);

  int64_t first_query = 0;
  int64_t first_key = 0;
  for (size_t sequence = 0; sequence < full.lengths.size(); ++sequence) {
    const int64_t keys = full.kv_lengths[sequence];
    std::vector<double> scores(keys);
    for (int64_t item = 0; item < full.lengths[sequence] * full.heads; ++item) {
      const int64_t head = item % full.heads;
      const int64_t at = first_query * full.heads + item;
      const auto key_at = [&](int64_t j) {
        return (first_key + j) * full.kv_heads + head / (full.heads / full.kv_heads);
      };
      double top = -INFINITY;
      for (int64_t j = 0; j < keys; ++j) {
        const float* q = &inputs.q[at * size];
        const float* k = &inputs.k[key_at(j) * size];
        double product = 0;
#pragma omp simd reduction(+ : product)
        for (int64_t c = 0; c < size; ++c) product += double{q[c]} * k[c];
        scores[j] = Score(full, inputs, sequence, head, item / full.heads, j, product);
        top = std::max(top, scores[j]);
      }
      if (top == -INFINITY) continue;
      double total = 0;
      for (double& score : scores) total += score = std::exp(score - top);
      for (int64_t j = 0; j < keys; ++j) {
        const float* v = &inputs.v[key_at(j) * v_size];
        const double weight = scores[j] / total;
        for (int64_t c = 0; c < v_size; ++c) expected.out[at * v_size + c] += weight * v[c];
      }
      expected.lse[at] = top + std::log(total);
    }
    first_query += full.lengths[sequence];
    first_key += keys;
  }
  return expected;
}

double RelativeError(std::span<const float> got, std::span<const double> want) {
  if (got.size() != want.size()) return INFINITY;
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < want.size(); ++i) {
    error += (got[i] - want[i]) * (got[i] - want[i]);
    norm += want[i] * want[i];
  }
  return std::sqrt(error / (norm > 0 ? norm : 1));
}

double LseError(std::span<const float> got, std::span<const double> want) {
  if (got.size() != want.size()) return INFINITY;
  double worst = 0;
  for (size_t i = 0; i < want.size(); ++i) {
    if (got[i] == want[i]) continue;
    if (!std::isfinite(got[i]) || !std::isfinite(want[i])) return INFINITY;
    worst = std::max(worst, std::abs(got[i] - want[i]) / std::max(std::abs(want[i]), 1.0));
  }
  return worst;
}

}  // namespace ringattn::test
