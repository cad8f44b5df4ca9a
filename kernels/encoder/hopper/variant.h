// What the launcher of Hopper's product and its kernels agree on.
#pragma once

#include <cuda.h>

#include <vector>

#include "kernels/encoder/ops.h"

namespace ringattn::kernels::encoder_cuda {

// Operands move in panels: so many bytes of each row, which TMA swizzles.
inline constexpr int kPanelBytes = 128;

// Only a tile this wide holds whole blocks of an FP8 result, with a gate or without.
inline constexpr int kFp8OutColumns = 2 * kFp8Block;

struct ProductTile {
  int rows;
  int columns;
  int panels;  // In a stage.
  int stages;
  int finishers;  // Warps. With the loader, they make whole warpgroups.

  // Warpgroups, each of which multiplies 64 rows. A lower tile leaves some of those unused.
  constexpr int multipliers() const { return rows > 64 ? 2 : 1; }
  constexpr int threads() const { return 128 * multipliers() + 32 * (finishers + 1); }
  constexpr int stage_bytes() const { return (rows + columns) * panels * kPanelBytes; }
  // Whether the multipliers need more registers than an equal share.
  constexpr bool trades_registers() const { return columns > 192 && finishers > 3; }
  // Whether two blocks can take one tile above the other, and read its weights once for both.
  constexpr bool may_pair() const { return columns >= 192; }
};

struct ProductArguments {
  CUtensorMap in;      // [panels, 1, rows, kPanelBytes]
  CUtensorMap weight;  // The same, or for a gate [panels, 2, outputs / 2, kPanelBytes].
  LinearArgs linear;
  int panels;     // In a row.
  int row_tiles;  // Each is as high as a cluster's tiles together.
  int column_tiles;
  int warm_bytes;  // Of the weights, which are fetched to the cache while the last kernel ends.
};

struct ProductVariant {
  ProductTile tile;
  bool fp8;
  int shared_bytes;
  const void* kernel;
};

std::vector<ProductVariant> F16Products();
std::vector<ProductVariant> Bf16Products();

}  // namespace ringattn::kernels::encoder_cuda
