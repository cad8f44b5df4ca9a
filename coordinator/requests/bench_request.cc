#include "coordinator/requests/bench_request.h"

#include <algorithm>

#include "base/status_macros.h"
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

}  // namespace ringattn::coordinator
