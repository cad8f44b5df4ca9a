#include "kernels/arithmetic.h"
#include "kernels/cuda/span_lists.h"

namespace ringattn::kernels::cuda {
namespace {

constexpr int kListWarps = 4;
constexpr int kSide = KeptSpan::kSide;
static_assert(kSparseTile == 2 * kSide, "KeptSpan::hidden has two runs of queries");

__device__ int Lane() { return threadIdx.x; }
__device__ int CountEarlierLanes(unsigned lanes) { return __popc(lanes & ((1U << Lane()) - 1)); }

// Whether any of the queries sees any of the span. If so, `hidden` is as a KeptSpan's.
__device__ bool Keeps(const StepArguments& step, int head, const QuerySegment& queries,
                      const KeySegment& span, uint32_t& hidden) {
  const BlockMaskShape& mask = step.block_mask;
  const int first = span.position / kSide;
  const int last = (span.position + span.length - 1) / kSide;
  bool kept = false;
#pragma unroll
  for (int run = 0; run < 2; ++run) {
    if (run * kSide >= queries.length) continue;
    const uint8_t* row = step.operands.block_mask + mask.RowOf(head, queries.index + run * kSide);
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const int square = min(first + i, last);
      const bool seen = row[mask.size == kSide ? square : square / 2] != 0;
      kept |= seen;
      if (!seen) hidden |= 1U << (4 * run + square % 4);
    }
  }
  return kept;
}

// A warp writes the list of one tile and head.
__global__ void ListSpans(const __grid_constant__ StepArguments step, SpanLists lists) {
  const int index = blockIdx.x * kListWarps + threadIdx.y;
  const int head = blockIdx.y;
  if (index >= step.tile_count) return;
  const Tile tile = step.tiles[index];
  KeptSpan* const list = lists.spans + head * lists.entries_per_head + lists.starts[index];
  uint32_t count = 0;
  for (int done = 0; done < tile.span_count; done += 32) {
    const uint32_t span = tile.first_span + done + Lane();
    uint32_t hidden = 0;
    const bool kept = done + Lane() < tile.span_count &&
                      Keeps(step, step.first_head + head, tile.queries, step.spans[span], hidden);
    const unsigned lanes = __ballot_sync(~0U, kept);
    if (kept) list[count + CountEarlierLanes(lanes)] = {span, hidden};
    count += __popc(lanes);
  }
  if (Lane() == 0) lists.counts[head * step.tile_count + index] = count;
}

// Puts the longest lists first, so that short ones fill the end of a launch. Lists with as many
// binary digits in their lengths count as equal, and stay in order of head and tile, which keeps
// their keys in the cache. It is a counting sort by one block, with a run of items for each warp.
__global__ void __launch_bounds__(32 * 32) OrderItems(int tiles, int heads, SpanLists lists) {
  __shared__ int counts[32][33];  // By class and warp.
  __shared__ int totals[32];
  const int warp = threadIdx.y;
  const int run = static_cast<int>(CeilDiv(tiles * heads, 32 * 32)) * 32;
  const int end = min((warp + 1) * run, tiles * heads);
  const auto item_at = [&](int index) {
    const int tile = index % tiles;
    const int list = lists.mask_heads == 1 ? 0 : index / tiles;
    return KeptItem{tile, index / tiles, list * lists.entries_per_head + lists.starts[tile],
                    lists.counts[list * tiles + tile]};
  };
  const auto class_of = [](const KeptItem& item) { return __clz(item.count) - 1; };

  counts[Lane()][warp] = 0;
  __syncwarp();
  for (int i = warp * run + Lane(); i < end; i += 32) {
    atomicAdd(&counts[class_of(item_at(i))][warp], 1);
  }
  __syncthreads();

  // Here a warp stands for a class, and a lane for a warp.
  int start = 0;
  for (int lane = 0; lane < Lane(); ++lane) start += counts[warp][lane];
  if (Lane() == 31) totals[warp] = start + counts[warp][31];
  __syncthreads();
  for (int longer = 0; longer < warp; ++longer) start += totals[longer];
  counts[warp][Lane()] = start;
  __syncthreads();

  for (int first = warp * run; first < end; first += 32) {
    const unsigned lanes = __ballot_sync(~0U, first + Lane() < end);
    if (first + Lane() >= end) break;
    const KeptItem item = item_at(first + Lane());
    int& next = counts[class_of(item)][warp];
    const unsigned alike = __match_any_sync(lanes, class_of(item));
    lists.items[next + CountEarlierLanes(alike)] = item;
    __syncwarp(lanes);
    if (CountEarlierLanes(alike) == 0) next += __popc(alike);
    __syncwarp(lanes);
  }
}

}  // namespace

cudaError_t WriteSpanLists(const StepArguments& step, const SpanLists& lists, cudaStream_t stream) {
  const dim3 blocks(CeilDiv(step.tile_count, kListWarps), lists.mask_heads);
  ListSpans<<<blocks, dim3(32, kListWarps), 0, stream>>>(step, lists);
  OrderItems<<<1, dim3(32, 32), 0, stream>>>(step.tile_count, step.heads, lists);
  return cudaGetLastError();
}

}  // namespace ringattn::kernels::cuda
