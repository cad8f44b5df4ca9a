// Whether a pass should launch each of its layers as one CUDA graph. The bits are the same.
#pragma once

#include <algorithm>

#include "absl/time/time.h"
#include "encoder/encoder.h"

namespace ringattn::encoder {

// A graph takes the host half the time of its launches, but leaves the GPU idle for about 5 us
// after it. So graphs pay off only where the host is the slower of the two. `host_time` is what it
// took to launch a layer of `flops` without one. The GPU's time is as fitted on an H200.
inline bool GraphsPayOff(const ModelInfo& info, double flops, absl::Duration host_time) {
  constexpr absl::Duration kEmptyLayer = absl::Microseconds(25);
  constexpr double kFlopsPerSecond = 350e12;
  constexpr double kFewestRows = 128;  // With fewer, a product waits for its weights.
  // No host is slower than this for long, so longer layers never use graphs.
  constexpr absl::Duration kLongestLayer = absl::Microseconds(40);
  const double fewest_flops = kFewestRows * 2 * info.layer_weights / info.layers;
  const absl::Duration in_a_graph =
      kEmptyLayer + absl::Seconds(std::max(flops, fewest_flops) / kFlopsPerSecond);
  return in_a_graph < std::min(host_time, kLongestLayer);
}

}  // namespace ringattn::encoder
