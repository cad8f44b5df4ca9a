#include "kernels/hopper/attention.h"

#include <algorithm>

#include "kernels/arithmetic.h"
#include "kernels/hopper/launcher.h"

namespace ringattn::kernels::hopper {
namespace {

Variant SmallestVariantFor(const AttentionProblem& problem) {
  const bool sparse = problem.block_mask.size > 0;
  for (const auto make : {SageVariant64, SageVariant72, SageVariant80, SageVariant128, Variant32,
                          Variant64, Variant72, Variant80, Variant96, Variant128, Variant192,
                          SparseSageVariant64, SparseSageVariant80, SparseSageVariant128,
                          SparseVariant64, SparseVariant96, SparseVariant128, SparseVariant192}) {
    const Variant variant = make();
    if (problem.quantized == variant.shape.quantized && sparse == variant.shape.sparse &&
        problem.head_size <= variant.shape.head_size &&
        problem.v_head_size <= variant.shape.v_head_size) {
      return variant;
    }
  }
  return sparse ? SparseVariant256() : Variant256();
}

// `tall` itself, for a size that has one shape.
Variant WithLowTiles(const Variant& tall) {
  for (const auto make : {ShortVariant32, ShortVariant64}) {
    const Variant low = make();
    if (!tall.shape.quantized && low.shape.head_size == tall.shape.head_size) return low;
  }
  return tall;
}

struct Tiling {
  Variant variant;
  int cluster_size;
};

// Of queries, with the last tile of each segment filled up.
int64_t PaddedRows(const BlockSchedule& schedule, int tile_rows) {
  int64_t rows = 0;
  for (const QuerySegment& segment : schedule.queries) rows += RoundUp(segment.length, tile_rows);
  return rows;
}

// A pair of blocks reads K and V once for both, which saves power. But it works in tiles of twice
// the height, which waste more on short segments and along a mask's edge. In 8 bits and
// with small heads, there is less to save.
bool PairsPayOff(const AttentionProblem& problem, const BlockSchedule& schedule, int rows) {
  constexpr int kLongSequence = 8192;
  const auto is_long = [&](const QuerySegment& segment) {
    return segment.position + segment.length >= kLongSequence;
  };
  const bool doubtful =
      problem.mask.right < kUnbounded || problem.quantized || problem.head_size <= 64;
  if (doubtful && std::ranges::none_of(schedule.queries, is_long)) {
    return false;
  }
  return PaddedRows(schedule, 2 * rows) * 100 <= PaddedRows(schedule, rows) * 102;
}

// Taller tiles are faster for each row, but they need more padding and leave more processors idle.
bool TallTilesPayOff(const DeviceInfo& device, const AttentionProblem& problem,
                     const BlockSchedule& schedule, const Variant& tall, const Variant& low) {
  constexpr double kTallSpeed = 1.17;
  const auto rows_of_a_processor = [&](int rows) {
    const int64_t items = PaddedRows(schedule, rows) / rows * problem.heads;
    return static_cast<double>(CeilDiv(items, device.processors) * rows);
  };
  return rows_of_a_processor(tall.shape.rows()) <
         kTallSpeed * rows_of_a_processor(low.shape.rows());
}

// The height of tiles changes a row's bits only where a window's left edge decides which key a tile
// begins with. There the window alone chooses, so that the rest of the batch cannot.
Tiling ChooseTiling(const DeviceInfo& device, const AttentionProblem& problem,
                    const BlockSchedule& schedule) {
  constexpr int kNarrowestForTallTiles = 8192;
  const Variant tall = SmallestVariantFor(problem);
  if (tall.shape.sparse) return {tall, 1};  // Each tile has keys of its own.
  const Variant low = WithLowTiles(tall);
  const auto meets_left_edge = [&](const QuerySegment& segment) {
    return segment.position + segment.length > problem.mask.left;
  };
  if (std::ranges::any_of(schedule.queries, meets_left_edge)) {
    const bool wide = int64_t{problem.mask.left} + problem.mask.right >= kNarrowestForTallTiles;
    return wide ? Tiling{tall, 2} : Tiling{low, 1};
  }
  const Variant& variant = TallTilesPayOff(device, problem, schedule, tall, low) ? tall : low;
  return {variant, PairsPayOff(problem, schedule, variant.shape.rows()) ? 2 : 1};
}

}  // namespace

absl::StatusOr<std::unique_ptr<BlockKernel>> PrepareAttention(Device& device,
                                                              const AttentionProblem& problem,
                                                              const BlockSchedule& schedule) {
  const Tiling tiling = ChooseTiling(device.info(), problem, schedule);
  return PrepareLauncher(device, problem, schedule, tiling.variant, tiling.cluster_size);
}

}  // namespace ringattn::kernels::hopper
