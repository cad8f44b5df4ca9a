// Restates a spec in a kernel's terms.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/block_attention.h"
#include "kernels/quantizer.h"
#include "ringattn/plan/sharding.h"
#include "ringattn/plan/valid_spec.h"

namespace ringattn::internal {

// A job's head sizes as kernels read them and as they travel: filled up with zeros, which change
// no score, to a size that every kernel of the device takes. So ranks agree whichever kernel runs.
// In 8 bits the sizes are a GPU's, on any device.
struct HeadFormat {
  HeadFormat(const ValidSpec& spec, DeviceKind device);

  DType dtype;
  int alignment;  // In bytes.
  int qk_size;
  int v_size;
  bool padded;  // Either size is above the spec's.

  int64_t QkBytes(int64_t rows, int heads) const { return rows * heads * qk_size * SizeOf(dtype); }
  int64_t VBytes(int64_t rows, int heads) const { return rows * heads * v_size * SizeOf(dtype); }
  // Of K and V together, in 8 bits.
  int64_t PageBytes(int64_t rows, int heads) const {
    return rows * heads * kernels::PageFormat(qk_size, v_size).bytes_per_key();
  }
};

constexpr int64_t LseBytes(int64_t rows, int heads) { return rows * heads * SizeOf(DType::kF32); }

kernels::BlockMaskShape ShapeOf(const std::optional<BlockMask>& mask);

kernels::AttentionProblem MakeProblem(const ValidSpec& spec, const HeadFormat& format,
                                      HeadRange heads);

// For a spec with `sage`.
kernels::QuantizerJob MakeQuantizerJob(const ValidSpec& spec, const Layout& layout, int position);

// What a key and its value take for each head, on their way round the ring. It leaves out any
// padding of heads in 16 or 32 bits.
int64_t RingBytesPerKey(const ValidSpec& spec);

}  // namespace ringattn::internal
