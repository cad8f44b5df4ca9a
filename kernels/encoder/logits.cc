#include "kernels/encoder/logits.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/convert.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/softmax.h"

namespace ringattn::kernels {
namespace {

void FoldRow(const FoldArgs& args, int64_t row, std::vector<float>& logits) {
  const auto* stored = static_cast<const std::byte*>(args.stored);
  logits.resize(args.columns);
  ToFloat(args.dtype, stored + row * args.columns * SizeOf(args.dtype), logits.data(),
          args.columns);
  if (args.scale != 1) {
    for (float& logit : logits) logit *= args.scale;
  }
  if (args.softcap > 0) {
    for (float& logit : logits) logit = args.softcap * std::tanh(logit / args.softcap);
  }

  LogitSummary& summary = args.summaries[row];
  if (args.first_id == 0) summary = {.top = -INFINITY};
  if (const int column = args.targets[row] - args.first_id; column >= 0 && column < args.columns) {
    summary.target = logits[column];
  }
  if (const float top = cpu::Maximum(logits.data(), args.columns); top > summary.top) {
    summary.sum *= std::exp(summary.top - top);
    summary.top = top;
    summary.top_id =
        args.first_id + static_cast<int>(std::ranges::find(logits, top) - logits.begin());
  }
  summary.sum += cpu::ExponentiateAndSum(logits.data(), args.columns, summary.top);
}

}  // namespace

absl::Status FoldLogits(Device& device, const FoldArgs& args) {
#ifdef RINGATTN_CUDA
  if (device.info().kind == DeviceKind::kCuda) return FoldLogitsOnGpu(device, args);
#endif
  std::vector<std::vector<float>> scratch(device.info().processors);
  cpu::ParallelFor(device.info().processors, args.rows,
                   [&](int64_t row, int thread) { FoldRow(args, row, scratch[thread]); });
  return absl::OkStatus();
}

}  // namespace ringattn::kernels
