// Turns one chunk of the heads that a ring position computes on into 8 bits, once a pass.
#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/quantizer.h"
#include "ringattn/exchange.h"
#include "ringattn/staging.h"

namespace ringattn::internal {

// Scores from different ranks' keys can be compared only if one centre was taken from them all. So
// the positions of a ring first send each other summaries of their keys.
class Quantization {
 public:
  Quantization(const Assignment& job, Exchange& exchange, const kernels::Buffer& scratch, int chunk,
               int kv_heads, std::unique_ptr<kernels::Quantizer> quantizer);

  // Collective. The operands of step 0, from the exact ones.
  absl::StatusOr<kernels::Operands> Apply(kernels::Operands operands);

 private:
  absl::Status ShareSummaries();

  const Assignment& job_;
  Exchange& exchange_;
  const kernels::Buffer& scratch_;
  std::unique_ptr<kernels::Quantizer> quantizer_;
  const int64_t offset_;  // Of the summaries, [positions, sequences, kv_heads].
  const int64_t count_;   // For each position.
};

}  // namespace ringattn::internal
