// The warps that take a tile's sums from shared memory to the result, while the next is multiplied.
#pragma once

#include <algorithm>

#include "kernels/arithmetic.h"
#include "kernels/encoder/hopper/shared.cuh"

namespace ringattn::kernels::encoder_cuda {

// Calls body(function), with a form of the activation that is as exact as T can show. GELU's tanh
// form is within 5e-4 of the exact one, which only bf16's rounding hides.
template <typename T, typename Body>
__device__ void WithActivation(Activation activation, Body body) {
  constexpr bool kCoarse = std::is_same_v<T, __nv_bfloat16>;
  if (activation == Activation::kSilu) return body([](float x) { return x * QuickSigmoid(x); });
  if (activation == Activation::kRelu) return body([](float x) { return Relu(x); });
  if (!kCoarse && activation == Activation::kGelu) return body([](float x) { return Gelu(x); });
  body([](float x) {
    const float inner = x * fmaf(x * x, 0.03567741F, 0.79788456F);
    return kCoarse ? fmaf(0.5F * x, CoarseTanh(inner), 0.5F * x) : x * QuickSigmoid(2 * inner);
  });
}

// In each row that it takes, a thread has two packs of 8 columns: a gate and what that multiplies,
// or the two halves of a head, or else just two. It takes a few rows at once, since shared memory
// is slow to answer beside the products. Roundings are spelt out, so that every tile's code gives
// the same bits.
template <typename T, bool kFp8, ProductTile kTile>
class Finisher {
 public:
  __device__ Finisher(const ProductArguments& arguments, ProductMemory<kTile>& memory, int thread)
      : arguments_(arguments), args_(arguments.linear), memory_(memory), thread_(thread) {}

  __device__ void Run() {
    ForEachTile<kTile>(arguments_, [&](int first_row, int column_tile) {
      first_row_ = first_row;
      rows_ = min(kTile.rows, static_cast<int>(args_.rows) - first_row);
      if (args_.activation) {
        WithActivation<T>(*args_.activation, [&](auto function) {
          if constexpr (kFp8 && kTile.columns == kFp8OutColumns) {
            if (args_.out_scales != nullptr) return Activate<true>(column_tile, function);
          }
          Activate<false>(column_tile, function);
        });
      } else if (args_.rotate) {
        if constexpr (32 % kLanes == 0) Rotate(column_tile);
      } else if (args_.accumulate) {
        Plain(column_tile, [](P* to, const P& values) { AddInMemory(to, values); });
      } else {
        Plain(column_tile, [](P* to, const P& values) { *to = values; });
      }
      __syncwarp();
      if (hopper::Lane() == 0) memory_.finished.Arrive();
      parity_ ^= 1;
    });
  }

 private:
  using P = Pack<T, 8>;
  using Values = Floats<P>;
  using Sums = Pack<SumType<T, kFp8>, 8>;
  static constexpr int kLanes = kTile.columns / 16;  // Of a row.
  static constexpr int kRoundRows = 32 * kTile.finishers / kLanes;
  static constexpr int kRounds = CeilDiv(kTile.rows, kRoundRows);
  static constexpr int kTwoRows = std::min(kRounds, 2);

  // One of a thread's two packs.
  struct Column {
    int in_tile;
    int pack;  // In a row of the product.
    bool exists;
    P bias;
    Values scales;

    __device__ Values Product(const Sums& sums) const {
      Values x = Widen(sums);
      const Values added = Widen(bias);
      for (int i = 0; i < 8; ++i) x[i] = kFp8 ? fmaf(x[i], scales[i], added[i]) : x[i] + added[i];
      return x;
    }
  };

  struct Row {
    int index;  // In the tile.
    Sums sums[2];
  };

  __device__ Column ColumnAt(int in_tile, int pack, int end) const {
    Column column = {in_tile, pack, pack < end, {}, {}};
    if (!column.exists) return column;
    if (args_.bias != nullptr) column.bias = static_cast<const P*>(args_.bias)[pack];
    if (kFp8) column.scales = Load<Values>(args_.weight_scales, pack);
    return column;
  }

  __device__ Column PlainColumn(int column_tile, int side) const {
    const int in_tile = thread_ % kLanes + side * kLanes;
    return ColumnAt(in_tile, column_tile * 2 * kLanes + in_tile, args_.outputs / 8);
  }

  // A warp stays together, so it may visit rows past the product's last.
  template <int kCount, typename Visit>
  __device__ void ForEachBatch(const Column (&columns)[2], Visit visit) const {
    memory_.summed.Wait(parity_);
    const int end = thread_ < kRoundRows * kLanes ? (rows_ + 15) & ~15 : 0;
#pragma unroll 1
    for (int first = thread_ / kLanes; first < end; first += kCount * kRoundRows) {
      Row rows[kCount];
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        const int index = first + j * kRoundRows;
        const auto* sums = reinterpret_cast<const Sums*>(memory_.sums[min(index, kTile.rows - 1)]);
        rows[j] = {index, {sums[columns[0].in_tile], sums[columns[1].in_tile]}};
      }
      visit(rows);
    }
  }

  template <int kCount, typename Visit>
  __device__ void ForEachRow(const Column (&columns)[2], Visit visit) const {
    ForEachBatch<kCount>(columns, [&](const Row(&rows)[kCount]) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) visit(rows[j]);
    });
  }

  __device__ bool Exists(const Row& row, const Column& column) const {
    return column.exists && row.index < rows_;
  }

  // In a result with so many packs in a row.
  __device__ int64_t PlaceOf(const Row& row, const Column& column, int packs) const {
    return int64_t{first_row_ + row.index} * packs + column.pack;
  }

  template <bool kInFp8>
  __device__ void Write(const Values& x, const Row& row, const Column& column, int packs) const {
    const int64_t place = PlaceOf(row, column, packs);
    if constexpr (kInFp8) {
      const float scale = Fp8Scale(MaxOverLanes(LargestMagnitude(x), kLanes));
      float* scales = args_.out_scales + column.pack / kLanes * args_.rows + first_row_;
      const Fp8Pack rounded = ToFp8(x, scale);
      if (Exists(row, column)) static_cast<Fp8Pack*>(args_.out)[place] = rounded;
      if (Exists(row, column) && thread_ % kLanes == 0) scales[row.index] = scale;
    } else {
      const P rounded = Narrow<P>(x);
      if (Exists(row, column)) static_cast<P*>(args_.out)[place] = rounded;
    }
  }

  template <typename Put>
  __device__ void Plain(int column_tile, Put put) const {
    const int packs = args_.outputs / 8;
    const Column columns[] = {PlainColumn(column_tile, 0), PlainColumn(column_tile, 1)};
    ForEachRow<std::min(kRounds, kFp8 ? 2 : 4)>(columns, [&](const Row& row) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        P x;
        if constexpr (kFp8) {
          x = Narrow<P>(columns[i].Product(row.sums[i]));
        } else {
          x = AddRounded(row.sums[i], columns[i].bias);
        }
        if (Exists(row, columns[i]))
          put(static_cast<P*>(args_.out) + PlaceOf(row, columns[i], packs), x);
      }
    });
  }

  template <bool kInFp8, typename Function>
  __device__ void Activate(int column_tile, Function function) const {
    const auto activated = [&](const Column& column, const Sums& sums) {
      Values x = column.Product(sums);
      for (int i = 0; i < 8; ++i) x[i] = function(x[i]);
      return x;
    };
    if (!args_.gated()) {
      const int packs = args_.outputs / 8;
      const Column columns[] = {PlainColumn(column_tile, 0), PlainColumn(column_tile, 1)};
      return ForEachRow<kTwoRows>(columns, [&](const Row& row) {
        Write<kInFp8>(activated(columns[0], row.sums[0]), row, columns[0], packs);
        Write<kInFp8>(activated(columns[1], row.sums[1]), row, columns[1], packs);
      });
    }
    // The tile's left half has gates, and its right half what they multiply.
    const int packs = args_.outputs / 16;
    const int lane = thread_ % kLanes;
    const int pack = column_tile * kLanes + lane;
    const Column columns[] = {ColumnAt(lane, pack, packs),
                              ColumnAt(lane + kLanes, packs + pack, 2 * packs)};
    ForEachRow<kTwoRows>(columns, [&](const Row& row) {
      Values x = activated(columns[0], row.sums[0]);
      x *= columns[1].Product(row.sums[1]);
      Write<kInFp8>(x, row, columns[0], packs);
    });
  }

  // The tile has whole heads, whose size is a power of two. V's are only passed on.
  __device__ void Rotate(int column_tile) const {
    constexpr int kCount = kTile.trades_registers() ? 1 : kTwoRows;
    const RotateArgs& rotate = *args_.rotate;
    const int packs = args_.outputs / 8;
    const int half = rotate.head_size / 16;
    const int in_half = thread_ & (half - 1);
    const int in_tile = 2 * (thread_ % kLanes) - in_half;
    const int pack = column_tile * 2 * kLanes + in_tile;
    const Column columns[] = {ColumnAt(in_tile, pack, packs),
                              ColumnAt(in_tile + half, pack + half, packs)};
    const bool turns = pack < (rotate.heads + rotate.kv_heads) * 2 * half;
    const bool norms = rotate.norm_weights != nullptr;
    const P* of_head = static_cast<const P*>(rotate.norm_weights) + in_half +
                       (pack < rotate.heads * 2 * half ? 0 : 2 * half);
    const P weights[] = {norms ? of_head[0] : P{}, norms ? of_head[half] : P{}};
    const float inverse_size = __fdividef(1, rotate.head_size);

    // Each row's cosines and sines are fetched a batch ahead.
    Values angles[kCount][2] = {};
    const auto fetch_angles = [&](int j, int row) {
      if (!turns || row >= rows_) return;
      const int64_t at = int64_t{first_row_ + row} * 2 * half + in_half;
      angles[j][0] = Load<Values>(rotate.angles, at);
      angles[j][1] = Load<Values>(rotate.angles, at + half);
    };
#pragma unroll
    for (int j = 0; j < kCount; ++j) fetch_angles(j, thread_ / kLanes + j * kRoundRows);

    ForEachBatch<kCount>(columns, [&](const Row(&rows)[kCount]) {
      Values x[kCount][2];
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        x[j][0] = columns[0].Product(rows[j].sums[0]);
        x[j][1] = columns[1].Product(rows[j].sums[1]);
      }
      if (norms) NormalizeHeads(x, half, inverse_size, rotate.epsilon, weights, turns);
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        if (turns) Turn(x[j][0], x[j][1], angles[j][0], angles[j][1]);
        fetch_angles(j, rows[j].index + kCount * kRoundRows);
        Write<false>(x[j][0], rows[j], columns[0], packs);
        Write<false>(x[j][1], rows[j], columns[1], packs);
      }
    });
  }

  // So many neighbouring `lanes` share a head. The whole warp calls it.
  template <int kCount>
  __device__ static void NormalizeHeads(Values (&x)[kCount][2], int lanes, float inverse_size,
                                        float epsilon, const P (&weights)[2], bool wanted) {
    float squares[kCount];
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      float sides[2] = {};
      for (int i = 0; i < 16; ++i)
        sides[i % 2] = fmaf(x[j][i % 2][i / 2], x[j][i % 2][i / 2], sides[i % 2]);
      squares[j] = sides[0] + sides[1];
    }
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        if (distance < lanes) squares[j] += __shfl_xor_sync(~0U, squares[j], distance);
      }
    }
    if (!wanted) return;
#pragma unroll
    for (int j = 0; j < 2 * kCount; ++j) {
      const float scale = rsqrtf(fmaf(squares[j / 2], inverse_size, epsilon));
      const Values weight = Widen(weights[j % 2]);
      for (int i = 0; i < 8; ++i)
        x[j / 2][j % 2][i] = __fmul_rn(x[j / 2][j % 2][i] * scale, weight[i]);
    }
  }

  __device__ static void Turn(Values& x, Values& y, const Values& cosine, const Values& sine) {
    for (int i = 0; i < 8; ++i) {
      const float turned = fmaf(x[i], cosine[i], -__fmul_rn(y[i], sine[i]));
      y[i] = fmaf(y[i], cosine[i], __fmul_rn(x[i], sine[i]));
      x[i] = turned;
    }
  }

  const ProductArguments& arguments_;
  const LinearArgs& args_;
  ProductMemory<kTile>& memory_;
  const int thread_;
  int first_row_ = 0;
  int rows_ = 0;  // Of this tile that exist.
  uint32_t parity_ = 0;
};

}  // namespace ringattn::kernels::encoder_cuda
