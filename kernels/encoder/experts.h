// The arithmetic of a mixture of experts, on one device.
//
// Each pair of a row and one of its experts gets a slot. Slots are sorted by expert, and each
// expert's are padded to whole tiles. The number of tiles is the most that any routing could need,
// so every size is known before the router has run, and the host never waits for it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "kernels/arithmetic.h"
#include "kernels/encoder/ops.h"

namespace ringattn::kernels {

inline constexpr int kMaxExperts = 1024;

struct RoutingSizes {
  int64_t rows = 0;
  int experts = 0;
  int active = 0;  // For each row.
  int tile_rows = 1;

  constexpr int64_t pairs() const { return rows * active; }
  constexpr int64_t tiles() const {
    return (pairs() + std::min<int64_t>(experts, pairs()) * (tile_rows - 1)) / tile_rows;
  }
  constexpr int64_t slots() const { return tiles() * tile_rows; }
};

// Where each row goes. A slot that no pair has takes row 0, and a tile without a pair expert 0.
struct Routing : RoutingSizes {
  int32_t* choices = nullptr;       // [rows, active]: each pair's expert, the likeliest first.
  float* shares = nullptr;          // [rows, active]: what multiplies its output.
  int32_t* pair_slots = nullptr;    // [rows, active]
  int32_t* slot_rows = nullptr;     // [slots]
  int32_t* tile_experts = nullptr;  // [tiles]
};

// out[slot] = in[slot] * transpose(weights[the slot's expert])
struct GroupedLinearArgs {
  int inputs = 0;
  int outputs = 0;
  const void* in = nullptr;
  const void* weights = nullptr;  // [experts, outputs, inputs]
  void* out = nullptr;
};

// Tensors are as EncoderOps describes them.
class ExpertOps {
 public:
  // `ops` outlives it.
  static std::unique_ptr<ExpertOps> Create(Device& device, EncoderOps& ops, DType dtype);
  virtual ~ExpertOps() = default;

  // The size of a tile. More pairs never get a smaller one.
  virtual int TileRows(int64_t pairs, int experts) const = 0;

  // Comes once before the others, with the largest sizes that they will get. None is empty.
  virtual absl::Status Reserve(const RoutingSizes& /*most*/) { return absl::OkStatus(); }

  // Fills `routing` from [rows, experts] logits. A share is the expert's part of the softmax over
  // all experts, or if `renormalize` over the row's active ones.
  virtual absl::Status Route(const void* logits, bool renormalize, const Routing& routing) = 0;
  virtual absl::Status GroupedLinear(const Routing& routing, const GroupedLinearArgs& args) = 0;
  // out[row] = the sum over the row's pairs of share * in[slot]
  virtual absl::Status Combine(const Routing& routing, int width, const void* in, void* out) = 0;
};

// The back end that Create gives for a GPU.
std::unique_ptr<ExpertOps> CreateCudaExpertOps(Device& device, DType dtype);

}  // namespace ringattn::kernels
