#include "coordinator/requests/bench_request.h"

#include <algorithm>
#include <cmath>

#include "base/status_macros.h"
#include "coordinator/requests/block_mask_request.h"
#include "coordinator/requests/encode_request.h"
#include "coordinator/requests/request_limits.h"
#include "daemon/wire.h"

namespace ringattn::coordinator {
namespace {

absl::StatusOr<std::vector<int>> NamedRanks(const internal::BenchRequest& request, int ranks) {
  std::vector<int> group;
  for (const int rank : request.ranks()) {
    const std::string field = absl::StrCat("ranks[", group.size(), "]");
    RETURN_IF_ERROR(CheckRange(field, rank, 0, ranks - 1));
    if (std::ranges::count(group, rank) > 0) return Invalid(field, " repeats rank ", rank);
    group.push_back(rank);
  }
  const int size = request.execution().cp_size();
  if (!group.empty() && size > 0 && size != request.ranks_size()) {
    return Invalid("ranks has ", group.size(), " ranks, but cp_size is ", size);
  }
  return group;
}

absl::StatusOr<Job> AttendJob(const internal::AttendBench& bench, const v1::Execution& execution) {
  ASSIGN_OR_RETURN(internal::ValidSpec spec, BenchSpec(bench));
  return Job{.spec = std::move(spec),
             .execution = execution,
             .ring_share = bench.ring_share(),
             .ring_rank = bench.ring_rank()};
}

// Links carry what a step of this ring would: 4 MiB between CPUs, and 64 MiB between GPUs. So the
// ring's memory is enough for them.
absl::StatusOr<Job> LinksJob(v1::Execution execution, DeviceKind device) {
  internal::AttendBench ring;
  ring.set_dtype(v1::DTYPE_F16);
  ring.set_heads(16);
  ring.set_head_size(128);
  ring.set_tokens(int64_t{device == DeviceKind::kCpu ? 512 : 8192} * execution.cp_size());
  execution.set_strategy(v1::STRATEGY_RING);
  return AttendJob(ring, execution);
}

absl::StatusOr<Job> ModelJob(const internal::EncodeBench& bench,
                             std::shared_ptr<const internal::ServedModel> model,
                             const v1::Execution& execution) {
  const int64_t batch = bench.batch();
  const int64_t tokens = bench.tokens();
  RETURN_IF_ERROR(CheckRange("batch", batch, 1, kMaxSequences));
  RETURN_IF_ERROR(CheckRange("tokens", tokens, 1,
                             std::min(model->description().max_tokens(), kMaxEncodeTokens)));
  RETURN_IF_ERROR(CheckRange("batch * tokens", batch * tokens, 1, kMaxEncodeTokens));
  return EncodeJob(std::move(model), std::vector<int64_t>(batch, tokens), execution);
}

}  // namespace

absl::StatusOr<internal::ValidSpec> BenchSpec(const internal::AttendBench& bench) {
  const v1::DType dtype = bench.dtype() == v1::DTYPE_UNSPECIFIED ? v1::DTYPE_BF16 : bench.dtype();
  RETURN_IF_ERROR(CheckRange("dtype", dtype, v1::DTYPE_F32, v1::DType_MAX));
  RETURN_IF_ERROR(CheckRange("tokens", bench.tokens(), 1, kMaxLength));
  RETURN_IF_ERROR(CheckRange("heads", bench.heads(), 1, kMaxHeads));
  RETURN_IF_ERROR(CheckRange("ring_share", bench.ring_share(), 0, kMaxRanks));
  const int share = std::max(bench.ring_share(), 1);
  RETURN_IF_ERROR(CheckRange("ring_rank", bench.ring_rank(), 0, share - 1));
  AttentionSpec spec = {.dtype = daemon::FromProto(dtype),
                        .heads = bench.heads(),
                        .kv_heads = bench.kv_heads(),
                        .head_size = bench.head_size(),
                        .v_head_size = bench.v_head_size(),
                        .lengths = {bench.tokens() * share},
                        .causal = bench.causal()};
  if (bench.has_window()) spec.window = {bench.window().left(), bench.window().right()};
  if (bench.bias() == "t5") {
    constexpr int kBuckets = 32;
    spec.bucketed_bias = {kBuckets, 128, std::vector<float>(int64_t{kBuckets} * spec.heads)};
  } else if (bench.bias() == "alibi") {
    spec.alibi_slopes.resize(spec.heads);
  } else if (!bench.bias().empty()) {
    return Invalid("bias is ", Quoted(bench.bias()), ", but must be t5 or alibi");
  }
  ASSIGN_OR_RETURN(internal::ValidSpec valid, internal::ValidSpec::From(std::move(spec)));
  if (bench.has_density()) return WithRandomBlockMask(valid, bench.density(), bench.block_size());
  if (bench.block_size() == 0) return valid;
  return Invalid("block_size is ", bench.block_size(), ", but density is unset");
}

absl::StatusOr<Job> ParseBench(const internal::BenchRequest& request,
                               std::shared_ptr<const internal::ServedModel> model, int ranks,
                               DeviceKind device) {
  RETURN_IF_ERROR(CheckExecution(request.execution(), ranks));
  if (std::isnan(request.seconds()) || request.seconds() < 0 ||
      request.seconds() > kMaxBenchSeconds) {
    return Invalid("seconds is ", request.seconds(), ", but must be from 0 to ", kMaxBenchSeconds);
  }
  if (request.job_case() == internal::BenchRequest::JOB_NOT_SET) return Invalid("job is unset");
  if (request.has_links() && request.seconds() > 0) {
    return Invalid("seconds is ", request.seconds(), ", but links get a fixed number of messages");
  }
  ASSIGN_OR_RETURN(const std::vector<int> group, NamedRanks(request, ranks));
  const int share = request.attend().ring_share();
  v1::Execution execution = request.execution();
  if (!group.empty()) execution.set_cp_size(request.ranks_size());
  if (share > 0 && execution.cp_size() > 1) {
    return Invalid("cp_size is ", execution.cp_size(), ", but ring_share runs on one rank");
  }
  if (execution.cp_size() == 0) execution.set_cp_size(share > 0 ? 1 : ranks);

  ASSIGN_OR_RETURN(Job job, request.has_links() ? LinksJob(execution, device)
                            : request.has_attend()
                                ? AttendJob(request.attend(), execution)
                                : ModelJob(request.encode(), std::move(model), execution));
  job.cp_group = group;
  return job;
}

}  // namespace ringattn::coordinator
