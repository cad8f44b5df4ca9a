// The compiled variants of the Hopper kernel, as its launcher sees them.
#pragma once

#include <cuda.h>

#include "kernels/cuda/step_arguments.h"

namespace ringattn::kernels::hopper {

// Smaller heads run on a larger shape: TMA fills the missing columns with zeros.
struct TileShape {
  int head_size;
  int v_head_size;
  int consumers;  // Warpgroups, of 64 queries each.
  int keys;
  int stages;              // K and V tiles in shared memory.
  bool q_in_registers;     // Saves a third of Q.K's reads from shared memory, where they are free.
  bool stages_state;       // Moves the accumulator through shared memory, where there is room.
  bool quantized = false;  // Reads 8-bit pages.

  constexpr int rows() const { return 64 * consumers; }
  constexpr int v_rows() const { return quantized ? v_head_size : keys; }  // That TMA loads.
  // The accumulator, and four statistics a thread.
  constexpr int state_floats() const { return rows() * (v_head_size + 8); }
};

struct Arguments {
  CUtensorMap q;
  CUtensorMap k;  // In a cluster of two, each block loads half of K's and V's rows for both.
  CUtensorMap v;  // Pages are described as heads, each with its own rows.
  cuda::StepArguments step;
  unsigned* next_item;    // 0 between launches.
  int heads_per_section;  // Heads whose K and V fit in the L2 cache together.
  int kv_heads;
  bool backwards;  // Last head first: the step before left its queries and state in the cache.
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

Variant SageVariant64();
Variant SageVariant72();
Variant SageVariant80();
Variant SageVariant128();

}  // namespace ringattn::kernels::hopper
