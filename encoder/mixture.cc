#include "encoder/mixture.h"

#include <algorithm>
#include <utility>

#include "base/status_macros.h"

namespace ringattn::encoder {

absl::StatusOr<std::unique_ptr<Mixture>> Mixture::Create(kernels::Device& device,
                                                         kernels::EncoderOps& ops, DType dtype,
                                                         const Architecture& architecture,
                                                         int64_t most_bytes) {
  const auto layer = std::ranges::find_if(
      architecture.layers, [](const LayerSpec& each) { return each.experts.has_value(); });
  if (layer == architecture.layers.end()) return nullptr;
  // A multiple of 128 keeps every chunk aligned as EncoderOps needs.
  const int64_t most_rows = device.info().kind == DeviceKind::kCpu ? 2048 : 32768;
  std::unique_ptr<Mixture> mixture(new Mixture(ops, dtype, architecture.width, most_rows));
  mixture->expert_ops_ = kernels::ExpertOps::Create(device, ops, dtype);
  RETURN_IF_ERROR(mixture->Reserve(device, *layer->experts, most_bytes));
  return mixture;
}

absl::Status Mixture::Run(const LayerSpec& spec, const ExpertWeights& weights, int64_t rows,
                          std::byte* values) {
  for (int64_t row = 0; row < rows; row += most_rows_) {
    RETURN_IF_ERROR(RunChunk(spec, weights, std::min(most_rows_, rows - row),
                             values + row * width_ * SizeOf(dtype_)));
  }
  return absl::OkStatus();
}

absl::Status Mixture::RunChunk(const LayerSpec& spec, const ExpertWeights& weights, int64_t rows,
                               void* values) {
  const ExpertsSpec& experts = *spec.experts;
  const kernels::Routing routing = {SizesOf(experts, rows),     choices_.data<int32_t>(),
                                    shares_.data<float>(),      pair_slots_.data<int32_t>(),
                                    slot_rows_.data<int32_t>(), tile_experts_.data<int32_t>()};
  RETURN_IF_ERROR(ops_.Linear({.rows = rows,
                               .inputs = width_,
                               .outputs = experts.count,
                               .in = values,
                               .weight = weights.router.data(),
                               .out = logits_.data()}));
  RETURN_IF_ERROR(expert_ops_->Route(logits_.data(), experts.renormalize, routing));
  // Each slot looks its row up, as a token does its embedding.
  RETURN_IF_ERROR(ops_.Embed({.rows = routing.slots(),
                              .width = width_,
                              .ids = routing.slot_rows,
                              .position_ids = routing.slot_rows,
                              .words = values,
                              .out = sorted_.data()}));
  RETURN_IF_ERROR(expert_ops_->GroupedLinear(
      routing, {width_, 2 * experts.inner, sorted_.data(), weights.up.data(), inner_.data()}));
  RETURN_IF_ERROR(
      ops_.Gate({routing.slots(), experts.inner, spec.activation, inner_.data(), gated_.data()}));
  RETURN_IF_ERROR(expert_ops_->GroupedLinear(
      routing, {experts.inner, width_, gated_.data(), weights.down.data(), sorted_.data()}));
  return expert_ops_->Combine(routing, width_, sorted_.data(), values);
}

kernels::RoutingSizes Mixture::SizesOf(const ExpertsSpec& spec, int64_t rows) const {
  return {rows, spec.count, spec.active, expert_ops_->TileRows(rows * spec.active, spec.count)};
}

absl::Status Mixture::Reserve(kernels::Device& device, const ExpertsSpec& spec,
                              int64_t most_bytes) {
  const int64_t size = SizeOf(dtype_);
  const int64_t slot_bytes = (width_ + int64_t{3} * spec.inner) * size;
  while (most_rows_ > 128 && SizesOf(spec, most_rows_).slots() * slot_bytes > most_bytes) {
    most_rows_ /= 2;
  }
  const kernels::RoutingSizes most = SizesOf(spec, most_rows_);
  // Fewer rows may have smaller tiles, and more of them, but never more than there are slots.
  const std::pair<kernels::Buffer*, int64_t> needs[] = {
      {&logits_, most.rows * spec.count * size},
      {&choices_, most.pairs() * sizeof(int32_t)},
      {&shares_, most.pairs() * sizeof(float)},
      {&pair_slots_, most.pairs() * sizeof(int32_t)},
      {&slot_rows_, most.slots() * sizeof(int32_t)},
      {&tile_experts_, most.slots() * sizeof(int32_t)},
      {&sorted_, most.slots() * width_ * size},
      {&inner_, most.slots() * 2 * spec.inner * size},
      {&gated_, most.slots() * spec.inner * size}};
  for (const auto& [buffer, bytes] : needs) {
    ASSIGN_OR_RETURN(*buffer, device.Allocate(bytes));
  }
  return expert_ops_->Reserve(most);
}

}  // namespace ringattn::encoder
