#include "ringattn/quantization.h"

#include <utility>

#include "base/status_macros.h"

namespace ringattn::internal {

Quantization::Quantization(const Assignment& job, Exchange& exchange,
                           const kernels::Buffer& scratch, int chunk, int kv_heads,
                           std::unique_ptr<kernels::Quantizer> quantizer)
    : job_(job),
      exchange_(exchange),
      scratch_(scratch),
      quantizer_(std::move(quantizer)),
      offset_(job.space.summaries + chunk * job.space.summary_bytes),
      count_(std::ssize(job.spec->kv_lengths) * kv_heads) {}

absl::StatusOr<kernels::Operands> Quantization::Apply(kernels::Operands operands) {
  const int positions = job_.mesh().ring_size;
  auto* summaries = reinterpret_cast<kernels::KeySummary*>(
      positions > 1 ? exchange_.inbox(offset_) : scratch_.data() + offset_);
  RETURN_IF_ERROR(quantizer_->Summarize(operands, summaries + job_.position * count_));
  if (positions > 1) RETURN_IF_ERROR(ShareSummaries());
  ASSIGN_OR_RETURN(operands.quantized, quantizer_->Quantize(operands, summaries, positions));
  operands.key_rows = job_.plan.steps[0].key_rows;
  return operands;
}

absl::Status Quantization::ShareSummaries() {
  const int64_t bytes = count_ * int64_t{sizeof(kernels::KeySummary)};
  const auto place = [&](int position) { return offset_ + position * bytes; };
  for (int other = 0; other < job_.mesh().ring_size; ++other) {
    if (other == job_.position) continue;
    const int peer = job_.ring_share ? 0 : job_.RankOf(other, job_.group);
    exchange_.AddSend(peer, exchange_.inbox(place(job_.position)), bytes,
                      place(job_.ring_share ? other : job_.position));
    exchange_.AddReceive(peer, place(other), bytes);
  }
  RETURN_IF_ERROR(exchange_.Start());
  return exchange_.Finish();
}

}  // namespace ringattn::internal
