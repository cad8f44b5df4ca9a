#include "ringattn/plan/workspace.h"

#include <algorithm>
#include <utility>

#include "kernels/arithmetic.h"
#include "kernels/tiles.h"

namespace ringattn::internal {
namespace {

// Heads over all head groups. A K/V head that two groups use counts twice.
struct HeadCounts {
  int most = 0;
  int total = 0;
};

HeadCounts CountHeads(const ValidSpec& spec, const Layout& layout, HeadRange GroupHeads::*kind) {
  HeadCounts counts;
  for (int group = 0; group < layout.mesh.head_groups; ++group) {
    const int count = (HeadsOfGroup(spec, layout, group).*kind).count;
    counts.most = std::max(counts.most, count);
    counts.total += count;
  }
  return counts;
}

}  // namespace

int64_t Carve(int64_t& total, int64_t bytes) {
  constexpr int64_t kAlignment = 256;
  return std::exchange(total, total + RoundUp(bytes, kAlignment));
}

Workspace DescribeWorkspace(const ValidSpec& spec, const Layout& layout, int rank, const Plan& plan,
                            const HeadFormat& format, bool strided) {
  const Mesh& mesh = layout.mesh;
  const auto rows_of = [&](Side side, int of) {
    return CountRows(ShardOf(spec, side, layout, of));
  };
  Workspace space;
  const auto inbox = [&](int64_t bytes) { return Carve(space.inbox_bytes, bytes); };
  const auto scratch = [&](int64_t bytes) { return Carve(space.scratch_bytes, bytes); };
  const HeadCounts kv_heads = CountHeads(spec, layout, &GroupHeads::kv);
  const bool all_to_all = mesh.head_groups > 1;

  for (size_t step = 1; step < std::min<size_t>(plan.steps.size(), 3); ++step) {
    if (spec->sage) {
      space.ring_k[step % 2] = inbox(format.PageBytes(plan.max_received_rows, kv_heads.most));
      continue;
    }
    space.ring_k[step % 2] = inbox(format.QkBytes(plan.max_received_rows, kv_heads.most));
    space.ring_v[step % 2] = inbox(format.VBytes(plan.max_received_rows, kv_heads.most));
  }
  if (spec->sage) {
    space.summary_bytes = mesh.ring_size * std::ssize(spec->kv_lengths) * kv_heads.most *
                          int64_t{sizeof(kernels::KeySummary)};
    const int64_t bytes = space.summary_bytes * CountHeadChunks(spec, layout);
    space.summaries = mesh.ring_size > 1 ? inbox(bytes) : scratch(bytes);
  }
  if (all_to_all) {
    const int most_heads = CountHeads(spec, layout, &GroupHeads::query).most;
    int64_t most_rows = CeilDiv(plan.max_query_rows, mesh.head_groups);
    for (int other = 0; layout.shards && other < mesh.ranks(); ++other) {
      most_rows = std::max(most_rows, rows_of(Side::kQuery, other));
    }
    space.received = {.q = inbox(format.QkBytes(plan.max_query_rows, most_heads)),
                      .k = inbox(format.QkBytes(plan.max_key_rows, kv_heads.most)),
                      .v = inbox(format.VBytes(plan.max_key_rows, kv_heads.most)),
                      .out = inbox(format.VBytes(most_rows, spec->heads)),
                      .lse = inbox(LseBytes(most_rows, spec->heads))};
  }

  const int own_heads = HeadsOfGroup(spec, layout, rank % mesh.head_groups).query.count;
  if (all_to_all || format.padded || (strided && plan.steps.size() > 1 && !spec->sage)) {
    const int64_t rows = rows_of(Side::kKey, rank);
    space.staged.k = scratch(format.QkBytes(rows, kv_heads.total));
    space.staged.v = scratch(format.VBytes(rows, kv_heads.total));
  }
  if (all_to_all || format.padded) {
    const int64_t rows = rows_of(Side::kQuery, rank);
    space.staged.q = scratch(format.QkBytes(rows, spec->heads));
    space.staged.out = scratch(format.VBytes(plan.query_rows, own_heads));
  }
  if (all_to_all) space.staged.lse = scratch(LseBytes(plan.query_rows, own_heads));
  if (spec.kept_blocks()) space.block_mask_bytes = ShapeOf(spec->block_mask).bytes();
  return space;
}

int64_t ExecutorBytes(const ValidSpec& spec, const Layout& layout, int rank, bool strided) {
  const int group = rank % layout.mesh.head_groups;
  const int position = rank / layout.mesh.head_groups;
  const Plan plan = MakePlan(spec, layout, position);
  int64_t most = 0;
  for (const DeviceKind device : {DeviceKind::kCpu, DeviceKind::kCuda}) {
    const HeadFormat format(spec, device);
    const Workspace space = DescribeWorkspace(spec, layout, rank, plan, format, strided);
    int64_t bytes = space.inbox_bytes + space.scratch_bytes + space.block_mask_bytes;
    for (const HeadChunk& chunk : ChunksOfGroup(spec, layout, group)) {
      if (chunk.query.count == 0) continue;
      const kernels::AttentionProblem problem = MakeProblem(spec, format, chunk.query);
      bytes += kernels::KernelWorkspaceBytes(problem, plan.schedule);
      if (spec->sage) bytes += QuantizerBytes(problem, MakeQuantizerJob(spec, layout, position));
    }
    most = std::max(most, bytes);
  }
  return most;
}

int64_t InboxBytes(const ValidSpec& spec, const Layout& layout, DeviceKind device) {
  return DescribeWorkspace(spec, layout, 0, MakePlan(spec, layout, 0), {spec, device}, false)
      .inbox_bytes;
}

int64_t ExchangedBytes(const ValidSpec& spec, const Layout& layout) {
  const Mesh& mesh = layout.mesh;
  // In floating point, since the largest specs on very many ranks pass 2^63.
  const auto kv_bytes =
      static_cast<double>((spec->head_size + spec->v_head_size) * SizeOf(spec->dtype));
  const double query_bytes = kv_bytes + LseBytes(1, 1);  // Q goes out, and both results come back.
  double bytes = static_cast<double>(RingBytesPerKey(spec)) * CountMovedRows(spec, layout);
  if (spec->sage) {
    bytes += static_cast<double>(spec->kv_lengths.size() * sizeof(kernels::KeySummary)) *
             mesh.ring_size * (mesh.ring_size - 1);
  }
  bytes *= CountHeads(spec, layout, &GroupHeads::kv).total;
  for (int position = 0; mesh.head_groups > 1 && position < mesh.ring_size; ++position) {
    const int64_t queries = CountRows(PositionShard(spec, Side::kQuery, layout, position));
    const int64_t keys = CountRows(PositionShard(spec, Side::kKey, layout, position));
    for (int group = 0; group < mesh.head_groups; ++group) {
      const GroupHeads heads = HeadsOfGroup(spec, layout, group);
      const auto own = [&](Side side) {
        return CountRows(ShardOf(spec, side, layout, position * mesh.head_groups + group));
      };
      bytes += query_bytes * heads.query.count * (queries - own(Side::kQuery));
      bytes += kv_bytes * heads.kv.count * (keys - own(Side::kKey));
    }
  }
  return static_cast<int64_t>(std::min(bytes, 0x1p62));
}

}  // namespace ringattn::internal
