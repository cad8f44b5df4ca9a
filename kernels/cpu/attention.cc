#include "kernels/cpu/attention.h"

#include <cblas.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <vector>

#include "base/status_macros.h"
#include "kernels/convert.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/softmax.h"
#include "kernels/tiles.h"

namespace ringattn::kernels::cpu {
namespace {

// The scores of one block take 512 KiB, which stays in a core's L2 cache.
constexpr int kTileRows = 256;
constexpr int kBlockKeys = 512;

// Under a block mask, a tile and a span lie in one block.
int TileRows(const AttentionProblem& problem) {
  return problem.block_mask.size > 0 ? problem.block_mask.size : kTileRows;
}

struct Matrix {
  const float* data;
  int stride;
};

// One tile and head: each row's running maximum and sum, then its accumulator.
struct State {
  State(float* data, int rows) : max(data), sum(data + rows), out(data + 2 * rows) {}
  static int64_t Floats(const AttentionProblem& problem) {
    return int64_t{TileRows(problem)} * (2 + problem.v_head_size);
  }

  float* max;
  float* sum;
  float* out;
};

// One thread's own.
struct Scratch {
  explicit Scratch(const AttentionProblem& problem)
      : q(new float[kTileRows * problem.head_size]),
        k(new float[kBlockKeys * problem.head_size]),
        v(new float[kBlockKeys * problem.v_head_size]),
        scores(new float[kTileRows * kBlockKeys]),
        state(new float[State::Floats(problem)]) {}

  std::unique_ptr<float[]> q, k, v, scores, state;
};

class CpuAttention final : public BlockKernel {
 public:
  CpuAttention(AttentionProblem problem, TileSchedule schedule, Buffer states, int threads)
      : problem_(std::move(problem)), schedule_(std::move(schedule)), states_(std::move(states)) {
    for (int i = 0; i < threads; ++i) scratch_.emplace_back(problem_);
  }

  absl::Status Run(int step, const Operands& operands) override {
    const int first = schedule_.step_starts[step];
    const int64_t tiles = schedule_.step_starts[step + 1] - first;
    ParallelFor(static_cast<int>(scratch_.size()), tiles * problem_.heads,
                [&](int64_t item, int thread) {
                  RunTile(schedule_.tiles[first + item % tiles], static_cast<int>(item / tiles),
                          operands, scratch_[thread]);
                });
    return absl::OkStatus();
  }

 private:
  void RunTile(const Tile& tile, int head, const Operands& operands, Scratch& scratch) const {
    const int rows = tile.queries.length;
    const int size = problem_.head_size;
    const int v_size = problem_.v_head_size;
    const int kv_head = problem_.KvHead(head);
    const int64_t slot = int64_t{tile.slot} * problem_.heads + head;
    const State state(tile.finish && !tile.resume
                          ? scratch.state.get()
                          : states_.data<float>() + slot * State::Floats(problem_),
                      TileRows(problem_));
    if (!tile.resume) {
      std::fill_n(state.max, rows, -INFINITY);
      std::fill_n(state.sum, rows, 0.0F);
      std::fill_n(state.out, rows * v_size, 0.0F);
    }

    const Matrix q = Widen(operands.q, tile.queries.row, rows, head, size, scratch.q.get());
    float* scores = scratch.scores.get();
    for (const KeySegment& span :
         std::span(schedule_.spans).subspan(tile.first_span, tile.span_count)) {
      if (IsHidden(tile.queries, head, span, operands)) continue;
      for (int offset = 0; offset < span.length; offset += kBlockKeys) {
        const KeySegment keys{span.row + offset, std::min(kBlockKeys, span.length - offset),
                              span.position + offset};
        const Matrix k = Widen(operands.k, keys.row, keys.length, kv_head, size, scratch.k.get());
        const Matrix v = Widen(operands.v, keys.row, keys.length, kv_head, v_size, scratch.v.get());
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, rows, keys.length, size,
                    problem_.scale, q.data, q.stride, k.data, k.stride, 0, scores, keys.length);
        for (int row = 0; row < rows; ++row) {
          Weigh(tile.queries, row, head, keys, operands, scores + row * keys.length, state);
        }
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, rows, v_size, keys.length, 1, scores,
                    keys.length, v.data, v.stride, 1, state.out, v_size);
      }
    }
    if (tile.finish) Finish(tile.queries, head, state, operands);
  }

  bool IsHidden(const QuerySegment& queries, int head, const KeySegment& span,
                const Operands& operands) const {
    const BlockMaskShape& mask = problem_.block_mask;
    return mask.size > 0 &&
           operands.block_mask[mask.RowOf(problem_.first_head + head, queries.index) +
                               span.position / mask.size] == 0;
  }

  // One head of some rows in fp32: in place if it is that already, and otherwise in `room`.
  Matrix Widen(ConstRows tensor, int64_t first_row, int rows, int head, int size,
               float* room) const {
    const int64_t first = first_row * tensor.stride + int64_t{head} * size;
    if (problem_.dtype == DType::kF32) {
      return {static_cast<const float*>(tensor.data) + first, static_cast<int>(tensor.stride)};
    }
    const uint16_t* from = static_cast<const uint16_t*>(tensor.data) + first;
    for (int row = 0; row < rows; ++row) {
      ToFloat(problem_.dtype, from + row * tensor.stride, room + row * size, size);
    }
    return {room, size};
  }

  // Turns one row of scores into weights, and moves that row's state to the new maximum.
  void Weigh(const QuerySegment& queries, int row, int head, const KeySegment& keys,
             const Operands& operands, float* scores, const State& state) const {
    const int64_t diagonal = int64_t{queries.position} + row - keys.position;
    const int64_t begin = std::clamp<int64_t>(diagonal - problem_.mask.left, 0, keys.length);
    const int64_t end = std::clamp<int64_t>(diagonal + problem_.mask.right + 1, begin, keys.length);
    std::fill(scores, scores + begin, 0.0F);
    std::fill(scores + end, scores + keys.length, 0.0F);

    const std::span visible(scores + begin, scores + end);
    if (problem_.softcap > 0) {
      for (float& score : visible) score = problem_.softcap * std::tanh(score / problem_.softcap);
    }
    AddBias(problem_.first_head + head, queries.index + row, keys.position + begin,
            begin - diagonal, operands, visible);

    const float max = std::max(state.max[row], Maximum(visible.data(), end - begin));
    const float shift = max == -INFINITY ? 0 : max;
    if (max != state.max[row]) {
      const float decay = std::exp(state.max[row] - shift);
      float* out = state.out + row * problem_.v_head_size;
      for (int i = 0; i < problem_.v_head_size; ++i) out[i] *= decay;
      state.sum[row] *= decay;
      state.max[row] = max;
    }
    state.sum[row] += ExponentiateAndSum(visible.data(), end - begin, shift);
  }

  // `key` and `offset` are the position and the r of the first score.
  void AddBias(int64_t head, int64_t query, int64_t key, int64_t offset, const Operands& operands,
               std::span<float> scores) const {
    const Bias& bias = problem_.bias;
    const auto count = static_cast<int>(scores.size());
    if (bias.kind == BiasKind::kAlibi) {
      const float slope = bias.table[head];
      for (int i = 0; i < count; ++i) scores[i] -= slope * static_cast<float>(std::abs(offset + i));
    } else if (bias.kind == BiasKind::kByOffset) {
      const float* centre = &bias.table[head * (2 * bias.radius + 1) + bias.radius];
      for (int i = 0; i < count; ++i) {
        scores[i] += centre[std::clamp<int64_t>(offset + i, -bias.radius, bias.radius)];
      }
    } else if (bias.kind == BiasKind::kDense) {
      const int64_t first = (head * bias.dense_queries + query) * bias.dense_keys + key;
      float values[kBlockKeys];
      ToFloat(bias.dense_dtype,
              static_cast<const char*>(operands.dense_bias) + first * SizeOf(bias.dense_dtype),
              values, count);
      for (int i = 0; i < count; ++i) scores[i] += values[i];
    }
  }

  void Finish(const QuerySegment& queries, int head, const State& state,
              const Operands& operands) const {
    const int size = problem_.v_head_size;
    for (int i = 0; i < queries.length; ++i) {
      const int64_t row = queries.row + i;
      const float inverse = state.sum[i] == 0 ? 0 : 1 / state.sum[i];
      float* out = state.out + i * size;
      for (int j = 0; j < size; ++j) out[j] *= inverse;
      const int64_t first = row * operands.out.stride + int64_t{head} * size;
      FromFloat(problem_.out_dtype(), out,
                static_cast<char*>(operands.out.data) + first * SizeOf(problem_.out_dtype()), size);
      if (operands.lse != nullptr) {
        operands.lse[row * problem_.heads + head] = state.max[i] + std::log(state.sum[i]);
      }
    }
  }

  const AttentionProblem problem_;
  const TileSchedule schedule_;
  Buffer states_;
  std::vector<Scratch> scratch_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<BlockKernel>> PrepareAttention(Device& device,
                                                              const AttentionProblem& problem,
                                                              const BlockSchedule& schedule) {
  const int rows = TileRows(problem);
  TileSchedule tiles = problem.block_mask.size > 0 ? CutAtBlocks(schedule, problem, rows, rows)
                                                   : CutIntoTiles(schedule, problem.mask, rows);
  ASSIGN_OR_RETURN(Buffer states, device.AllocateWorkspace(State::Floats(problem) * tiles.slots *
                                                           problem.heads * SizeOf(DType::kF32)));
  // So little work is done before another thread could wake.
  constexpr int64_t kLeastSharedProducts = 1 << 18;
  int64_t pairs = 0;
  for (const Tile& tile : tiles.tiles) {
    for (const KeySegment& keys :
         std::span(tiles.spans).subspan(tile.first_span, tile.span_count)) {
      pairs += int64_t{tile.queries.length} * keys.length;
    }
  }
  const bool tiny = pairs < kLeastSharedProducts / problem.heads / problem.head_size;
  return std::make_unique<CpuAttention>(problem, std::move(tiles), std::move(states),
                                        tiny ? 1 : device.info().processors);
}

}  // namespace ringattn::kernels::cpu
