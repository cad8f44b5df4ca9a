#include "worker/bench/attend_workload.h"

#include "base/status_macros.h"
#include "ringattn/plan/kept_blocks.h"
#include "ringattn/plan/plan.h"
#include "worker/bench/sample_check.h"

namespace ringattn::worker {

using internal::Layout;
using internal::ValidSpec;

absl::StatusOr<AttendWorkload> PrepareAttend(kernels::Device& device, const internal::Group& group,
                                             const ValidSpec& spec, const Layout& layout,
                                             const internal::ExecutorOptions& options, int rank) {
  if (spec->dense_bias) {
    return absl::InvalidArgumentError("dense_bias is set, but the benchmark does not make one");
  }
  AttendWorkload work;
  ASSIGN_OR_RETURN(work.executor, internal::Executor::Create(device, group, spec, layout, options));
  const auto random = [&](Input input, int64_t count) -> absl::StatusOr<kernels::Buffer> {
    ASSIGN_OR_RETURN(kernels::Buffer buffer, device.Allocate(count * SizeOf(spec->dtype)));
    RETURN_IF_ERROR(device.FillNormal(buffer.data(), spec->dtype, count, SeedOf(input, rank)));
    return buffer;
  };
  const int64_t queries =
      internal::CountRows(ShardOf(spec, internal::Side::kQuery, layout, rank)) * spec->heads;
  const int64_t keys =
      internal::CountRows(ShardOf(spec, internal::Side::kKey, layout, rank)) * spec->kv_heads;
  ASSIGN_OR_RETURN(work.q, random(Input::kQ, queries * spec->head_size));
  ASSIGN_OR_RETURN(work.k, random(Input::kK, keys * spec->head_size));
  ASSIGN_OR_RETURN(work.v, random(Input::kV, keys * spec->v_head_size));
  ASSIGN_OR_RETURN(work.out, device.Allocate(queries * spec->v_head_size * SizeOf(spec->dtype)));
  RETURN_IF_ERROR(device.Fill(work.out.data(), 0xFF, work.out.size()));  // NaN in every type.
  return work;
}

double CountFlops(const ValidSpec& spec, const Layout& layout, int rank) {
  const int groups = layout.mesh.head_groups;
  const internal::HeadRange heads = HeadsOfGroup(spec, layout, rank % groups).query;
  const internal::KeptBlocks* const kept = spec.kept_blocks().get();
  double pairs = 0;
  for (const TokenRange& range :
       PositionShard(spec, internal::Side::kQuery, layout, rank / groups)) {
    const kernels::QuerySegment queries = SegmentOf(spec, range);
    const internal::RowRun keys = {0, spec->kv_lengths[range.sequence]};
    for (int place = heads.first; place < heads.first + heads.count; ++place) {
      pairs += kept != nullptr
                   ? kept->Pairs(queries, keys, layout.HeadAt(place))
                   : internal::VisiblePairs(spec.mask(), {queries.position, range.length}, keys);
    }
  }
  return 2 * pairs * (spec->head_size + spec->v_head_size);
}

}  // namespace ringattn::worker
