// The order in which a kernel's processors take a step's items, each one head of one tile, and
// where that order can be cut. Pure.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/block_attention.h"

namespace ringattn::kernels {

struct Item {
  int32_t tile;
  int32_t head;
};

// Section by section of the heads, and within a section tile by tile. Plain data.
struct ItemOrder {
  int32_t tiles;
  int32_t heads;
  int32_t heads_per_section;
  bool backwards;  // Last head first.

  constexpr int32_t size() const { return tiles * heads; }

  constexpr Item At(int32_t index) const {
    const int32_t section_items = tiles * heads_per_section;
    const int32_t first_head = index / section_items * heads_per_section;
    const int32_t section_heads = std::min(heads_per_section, heads - first_head);
    const int32_t within = index % section_items;
    const int32_t head = first_head + within % section_heads;
    return {within / section_heads, backwards ? heads - 1 - head : head};
  }
};

// Refuses a job with more items than a launch can number.
absl::Status CheckItemCount(int64_t tiles, int heads);

// When the last item ends, if each goes to the first processor that is free. In the costs' unit.
int64_t TimeOf(const ItemOrder& order, std::span<const int64_t> tile_costs, int processors);

// Cuts the items into runs that take up to 1.5 times `share` of the step, or else one item for each
// processor. Each ends where the processors would finish most nearly together. `tile_costs` are
// above 0, and in any unit.
std::vector<StepPart> CutIntoParts(const ItemOrder& order, std::span<const int64_t> tile_costs,
                                   int processors, double share);

// Whether the kernel's BlockKernel::Parts does that.
constexpr bool CutsStepsIntoParts(KernelKind kind) { return kind == KernelKind::kHopper; }

}  // namespace ringattn::kernels
