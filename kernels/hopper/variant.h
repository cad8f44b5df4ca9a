// The compiled variants of the Hopper kernel, as its launcher sees them.
#pragma once

#include <cuda.h>

#include "kernels/cuda/step_arguments.h"
#include "kernels/items.h"

namespace ringattn::kernels::hopper {

// Smaller heads run on a larger shape: TMA fills the missing columns with zeros.
struct TileShape {
  int head_size;
  int v_head_size;
  int consumers;  // Warpgroups, of 64 queries each.
  int keys;
  int stages;              // K and V tiles in shared memory.
  bool q_in_registers;     // Saves a third of Q.K's reads from shared memory, where they are free.
  bool stages_state;       // Moves results through shared memory, where there is room.
  bool quantized = false;  // Reads 8-bit pages.
  bool sparse = false;     // Takes its items and their spans from a SpanLister.
  // Puts a tile's exponentials after the wait for P.V, where they interleave with their sums and
  // roundings. ptxas may still move them, in either direction.
  bool weighs_late = false;
  // In 16 bits, a warpgroup with no queries skips its arithmetic, as it always does in 8. With two
  // warpgroups, stopping and starting one can cost more than it saves.
  bool passes_over = false;

  constexpr int rows() const { return 64 * consumers; }
  constexpr int v_rows() const { return quantized ? v_head_size : keys; }  // That TMA loads.
  constexpr int warps() const { return 4 * consumers; }
  // Each row's accumulator, reference and sum.
  constexpr int state_floats() const { return rows() * (v_head_size + 2); }
  // A warp's part of the state must start where TMA's swizzle pattern does.
  constexpr bool stages_output() const { return stages_state && v_head_size % 16 == 0; }
};

struct Arguments {
  CUtensorMap q;
  CUtensorMap k;    // In a cluster of two, each block loads half of K's and V's rows for both.
  CUtensorMap v;    // Pages are described as heads, each with its own rows.
  CUtensorMap out;  // In boxes of a warp's rows, if the output is staged.
  cuda::StepArguments step;
  ItemOrder order;
  int first_item;  // This launch's part of the step.
  int end_item;
  unsigned* claims;     // 0 between launches. If null, the items are dealt out in advance.
  float* block_states;  // One for each block, if a tile has more than kLongestSum keys.
  int kv_heads;
};

struct Variant {
  TileShape shape;
  int shared_bytes;
  const void* kernels[2][2];  // By whether it is bf16, and whether scores are adjusted.
};

Variant Variant32();
Variant Variant64();
Variant Variant72();
Variant Variant80();
Variant Variant96();
Variant Variant128();
Variant Variant192();
Variant Variant256();

// With fewer rows in a tile, and the same bits.
Variant ShortVariant32();
Variant ShortVariant64();

Variant SageVariant64();
Variant SageVariant72();
Variant SageVariant80();
Variant SageVariant128();

Variant SparseVariant64();
Variant SparseVariant96();
Variant SparseVariant128();
Variant SparseVariant192();
Variant SparseVariant256();

Variant SparseSageVariant64();
Variant SparseSageVariant80();
Variant SparseSageVariant128();

}  // namespace ringattn::kernels::hopper
