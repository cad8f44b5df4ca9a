#include "coordinator/requests/bench_request.h"

#include <algorithm>
#include <cmath>

#include "base/status_macros.h"
#include "coordinator/requests/encode_request.h"
#include "coordinator/requests/request_limits.h"
#include "daemon/wire.h"

namespace ringattn::coordinator {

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
  return internal::ValidSpec::From(std::move(spec));
}

absl::StatusOr<Job> ParseBench(const internal::BenchRequest& request,
                               std::shared_ptr<const internal::ServedModel> model, int ranks) {
  RETURN_IF_ERROR(CheckExecution(request.execution(), ranks));
  if (std::isnan(request.seconds()) || request.seconds() < 0 ||
      request.seconds() > kMaxBenchSeconds) {
    return Invalid("seconds is ", request.seconds(), ", but must be from 0 to ", kMaxBenchSeconds);
  }
  if (request.job_case() == internal::BenchRequest::JOB_NOT_SET) return Invalid("job is unset");
  const int share = request.attend().ring_share();
  v1::Execution execution = request.execution();
  if (share > 0 && execution.cp_size() > 1) {
    return Invalid("cp_size is ", execution.cp_size(), ", but ring_share runs on one rank");
  }
  if (execution.cp_size() == 0) execution.set_cp_size(share > 0 ? 1 : ranks);

  if (request.has_attend()) {
    ASSIGN_OR_RETURN(internal::ValidSpec spec, BenchSpec(request.attend()));
    return Job{.spec = std::move(spec),
               .execution = execution,
               .ring_share = share,
               .ring_rank = request.attend().ring_rank()};
  }
  const int64_t batch = request.encode().batch();
  const int64_t tokens = request.encode().tokens();
  RETURN_IF_ERROR(CheckRange("batch", batch, 1, kMaxSequences));
  RETURN_IF_ERROR(CheckRange("tokens", tokens, 1,
                             std::min(model->description().max_tokens(), kMaxEncodeTokens)));
  RETURN_IF_ERROR(CheckRange("batch * tokens", batch * tokens, 1, kMaxEncodeTokens));
  return EncodeJob(std::move(model), std::vector<int64_t>(batch, tokens), execution);
}

}  // namespace ringattn::coordinator
