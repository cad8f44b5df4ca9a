// A softmax over a whole vocabulary, from one tile of its logits at a time.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/device.h"

namespace ringattn::kernels {

// What a row's logits so far come to. A NaN among them leaves `sum` NaN.
struct LogitSummary {
  float top = 0;       // The largest.
  float sum = 0;       // Of exp(logit - top).
  float target = 0;    // The target's logit, once a tile has held it.
  int32_t top_id = 0;  // The first id that has `top`.
};

// A logit is scale * stored, and then softcap * tanh(that / softcap) if `softcap` is above 0.
struct FoldArgs {
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int columns = 0;
  int32_t first_id = 0;  // Of the first column. The tile at 0 starts the summaries.
  float scale = 1;
  float softcap = 0;
  const void* stored = nullptr;       // [rows, columns]
  const int32_t* targets = nullptr;   // [rows]
  LogitSummary* summaries = nullptr;  // [rows]
};

// Adds a tile to its rows' summaries. Tiles come in the order of their ids.
absl::Status FoldLogits(Device& device, const FoldArgs& args);

// The back end that FoldLogits calls for a GPU.
absl::Status FoldLogitsOnGpu(Device& device, const FoldArgs& args);

}  // namespace ringattn::kernels
