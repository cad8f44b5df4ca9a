// Turns Q and K into INT8. Both are first rotated alike, which changes no product, but spreads a
// channel of outliers over the 31 beside it.
#pragma once

#include <array>
#include <bit>

#include "kernels/sage/chunk.cuh"

namespace ringattn::kernels::sage {

// A thread's channels of two rows, in the order in which the tensor cores take their left operand.
struct alignas(16) TwoRows {
  uint32_t pairs[kChannels / 2][2];
};

// Adds products over a quad's 32 channels: those of this quad's two `left` rows with the `right` of
// quads 2 * InQuad() and the next. `sums` has the first left row's two, and then the second's.
template <typename T>
__device__ void AddProducts(const TwoRows& left, const Channels<T>& right, float (&sums)[4]) {
#define RINGATTN_MMA(type)                                                                \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                     \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])               \
               : "r"(left.pairs[i][0]), "r"(left.pairs[i][1]), "r"(left.pairs[i + 1][0]), \
                 "r"(left.pairs[i + 1][1]), "r"(right.bits[i]), "r"(right.bits[i + 1]))
#pragma unroll
  for (int i = 0; i < kChannels / 2; i += 2) {
    if constexpr (std::is_same_v<T, __half>) {
      RINGATTN_MMA("f16");
    } else {
      RINGATTN_MMA("bf16");
    }
  }
#undef RINGATTN_MMA
}

// A thread's part of a Hadamard transform of a quad's channels, after arbitrary signs that keep
// smooth rows from piling up in one channel. It multiplies products by kQuadChannels.
template <typename T>
class Rotation {
 public:
  static constexpr int kResults = kQuadChannels / 8;  // Of a row, for each quad.

  constexpr Rotation() = default;
  constexpr explicit Rotation(unsigned lane) {
    constexpr uint32_t kSigns = 0x6C8E95A7;
    constexpr uint32_t kOne = std::is_same_v<T, __half> ? 0x3C00 : 0x3F80;
    for (unsigned r = 0; r < kResults; ++r) {
      for (unsigned c = 0; c < kChannels; ++c) {
        const unsigned result = lane / 4 * kResults + r;
        const unsigned channel = lane % 4 * kChannels + c;
        const uint32_t sign = ((kSigns >> channel) + std::popcount(channel & result)) % 2;
        entries_[r / 2].pairs[c / 2][r % 2] |= (sign << 15 | kOne) << c % 2 * 16;
      }
    }
  }

  // Gives this quad's results for the rows of quads 2 * InQuad() and the next.
  __device__ void Apply(const Channels<T>& row, float (&rotated)[2][kResults]) const {
#pragma unroll
    for (int r = 0; r < kResults; r += 2) {
      float sums[4] = {};
      AddProducts(entries_[r / 2], row, sums);
#pragma unroll
      for (int i = 0; i < 4; ++i) rotated[i % 2][r + i / 2] = sums[i];
    }
  }

 private:
  TwoRows entries_[kResults / 2] = {};
};

template <typename T>
constexpr std::array<Rotation<T>, 32> RotationsOfLanes() {
  std::array<Rotation<T>, 32> rotations;
  for (unsigned lane = 0; lane < 32; ++lane) rotations[lane] = Rotation<T>(lane);
  return rotations;
}

template <typename T>
__device__ constexpr std::array kRotations = RotationsOfLanes<T>();

// A warp's rows of a chunk, in groups of eight. Of each group, a thread loads from one row and has
// results for two. It rotates them twice, to measure and to store them, since the results would not
// fit its registers. A row has kParts times kQuadChannels.
template <typename T, int kParts>
class WarpRows {
 public:
  static constexpr int kRows = kChunkRows / kWarps;
  static constexpr int kGroups = kRows / 8;
  static constexpr int kResultRows = 2 * kGroups;

  // In the chunk.
  __device__ static int FirstRow() { return Warp() * kRows; }
  __device__ static int ResultRow(int i) { return FirstRow() + i / 2 * 8 + 2 * InQuad() + i % 2; }

  __device__ explicit WarpRows(const HeadRows<T>& rows) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        held_[group][part] = rows.Load(LoadedRow(group), Channel(part));
      }
    }
  }

  // Each row's product with `centre`.
  __device__ void Project(const float* centre, float (&products)[kResultRows]) const {
    float sums[kGroups][4] = {};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const auto shift = Channels<T>::ShiftsTo(centre + Channel(part));
      const TwoRows left = {{{shift.bits[0]}, {shift.bits[1]}, {shift.bits[2]}, {shift.bits[3]}}};
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        AddProducts(left, held_[group][part], sums[group]);
      }
    }
#pragma unroll
    for (int i = 0; i < kResultRows; ++i) products[i] = -2 * sums[i / 2][i % 2];
  }

  // Of the chunk's first `rows`.
  __device__ void CentreAndHalve(const float* centre, int rows) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const auto shift = Channels<T>::ShiftsTo(centre + Channel(part));
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        held_[group][part].HalveAndAdd(shift, LoadedRow(group) < rows);
      }
    }
  }

  // Finds the largest magnitude in each block of 1, 32 or 64 rows. A NaN counts as the largest, and
  // so reaches the results through its scale.
  __device__ void Measure(int block) {
#pragma unroll
    for (float& largest : largest_) largest = 1e-30F;  // Rows of zeros need a scale too.
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        float rotated[2][kResults];
        rotation_.Apply(held_[group][part], rotated);
#pragma unroll
        for (int i = 0; i < 2 * kResults; ++i) {
          Raise(largest_[2 * group + i % 2], fabsf(rotated[i % 2][i / 2]));
        }
      }
    }
    block == 1 ? ShareInRow() : ShareInBlock(block);
  }

  __device__ float Scale(int i) const { return largest_[i] * (1 / kLargestInt8); }

  // `place(i)` is where a row goes, or null. The order of its channels matters only in that Q and K
  // share it.
  template <typename Place>
  __device__ void Store(Place place) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      Words rounded[2];
      Round(group, rounded);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        if (void* to = place(2 * group + row)) static_cast<Words*>(to)[Quad()] = rounded[row];
      }
    }
  }

 private:
  struct alignas(4 * (kParts & -kParts)) Words {
    uint32_t of_part[kParts];
  };

  static constexpr int kResults = Rotation<T>::kResults;
  static constexpr float kLargestInt8 = 127;

  __device__ static int LoadedRow(int group) { return FirstRow() + 8 * group + Quad(); }
  __device__ static int Channel(int part) { return part * kQuadChannels + InQuad() * kChannels; }

  __device__ static void Raise(float& largest, float value) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(value));
  }

  __device__ void ShareInRow() {
#pragma unroll
    for (int lanes = 4; lanes < 32; lanes *= 2) {
#pragma unroll
      for (float& largest : largest_) Raise(largest, __shfl_xor_sync(~0U, largest, lanes));
    }
  }

  __device__ void ShareInBlock(int block) {
    __shared__ float by_warp[kWarps];
    float all = largest_[0];
#pragma unroll
    for (int i = 1; i < kResultRows; ++i) Raise(all, largest_[i]);
    all = __uint_as_float(__reduce_max_sync(~0U, __float_as_uint(all)));
    if (block > kRows) {
      by_warp[Warp()] = all;
      __syncthreads();
      Raise(all, by_warp[Warp() ^ 1]);
    }
#pragma unroll
    for (float& largest : largest_) largest = all;
  }

  __device__ void Round(int group, Words (&rounded)[2]) const {
    // Adding this rounds to an integer, and leaves it in the lowest bits.
    constexpr float kRounder = 0x1.8p23F;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      float rotated[2][kResults];
      rotation_.Apply(held_[group][part], rotated);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float factor = __fdividef(kLargestInt8, largest_[2 * group + row]);
        const auto pair = [&](int r) {
          return __byte_perm(__float_as_uint(fmaf(rotated[row][r], factor, kRounder)),
                             __float_as_uint(fmaf(rotated[row][r + 1], factor, kRounder)), 0x40);
        };
        rounded[row].of_part[part] = __byte_perm(pair(0), pair(2), 0x5410);
      }
    }
  }

  const Rotation<T> rotation_ = kRotations<T>[threadIdx.x % 32];
  Channels<T> held_[kGroups][kParts];
  float largest_[kResultRows];
};

template <typename T, int kParts>
__device__ void QuantizeQ(const Arguments& arguments, const Chunk& chunk) {
  using Rows = WarpRows<T, kParts>;
  if (!chunk.HasPage(Rows::FirstRow())) return;
  Rows rows(chunk.RowsOf<T>(arguments.q));
  const int kv_head = (arguments.first_head + chunk.head) / arguments.heads_per_kv_head -
                      arguments.first_head / arguments.heads_per_kv_head;
  rows.Measure(arguments.q.block);
  AwaitEarlierKernels();
  float offsets[Rows::kResultRows];
  rows.Project(chunk.CentresOf(arguments, kv_head).k, offsets);

  const auto exists = [&](int i) { return Rows::ResultRow(i) < chunk.range.length; };
  const auto index = [&](int i) {
    return int64_t{chunk.range.row + Rows::ResultRow(i)} * arguments.q.heads + chunk.head;
  };
#pragma unroll
  for (int i = 0; i < Rows::kResultRows; ++i) {
    if (exists(i) && Quad() == 0) arguments.q_scales[index(i)] = {rows.Scale(i), offsets[i]};
  }
  rows.Store([&](int i) {
    return exists(i) ? arguments.q_out + index(i) * (kParts * kQuadChannels) : nullptr;
  });
}

template <typename T, int kParts>
__device__ void QuantizeK(const Arguments& arguments, const Chunk& chunk) {
  using Rows = WarpRows<T, kParts>;
  static_assert(Rows::kRows == kRunKeys);
  if (!chunk.HasPage(Rows::FirstRow())) return;
  Rows rows(chunk.RowsOf<T>(arguments.k));
  AwaitEarlierKernels();
  rows.CentreAndHalve(chunk.CentresOf(arguments, chunk.head).k, chunk.range.length);
  rows.Measure(arguments.k.block);

  std::byte* page = chunk.PageOf(arguments, Rows::FirstRow());
  rows.Store([&](int i) {
    return page + KRowOf(Rows::ResultRow(i) % kPageKeys) * (kParts * kQuadChannels);
  });
  if (threadIdx.x % 32 == 0) {
    auto* scales = reinterpret_cast<RunScales*>(page + arguments.format.scales_offset());
    scales[Rows::FirstRow() % kPageKeys / kRunKeys].k = rows.Scale(0) * (2.0F / kQuadChannels);
  }
}

}  // namespace ringattn::kernels::sage
