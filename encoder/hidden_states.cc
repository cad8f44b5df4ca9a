#include "encoder/hidden_states.h"

#include <algorithm>

#include "base/status_macros.h"
#include "kernels/convert.h"

namespace ringattn::encoder {

absl::StatusOr<HiddenStates> HiddenStates::Create(const Network& network, std::vector<int> layers,
                                                  int64_t rows) {
  HiddenStates states;
  states.network_ = &network;
  states.layers_ = std::move(layers);
  const int deepest = std::ranges::max(states.layers_);
  const int64_t bytes = rows * network.info.width * SizeOf(network.info.dtype);
  for (const int layer : states.layers_) {
    if (layer == deepest || states.copies_.contains(layer)) continue;
    ASSIGN_OR_RETURN(states.copies_[layer], network.device->Allocate(bytes));
  }
  return states;
}

absl::Status HiddenStates::Keep(int layer, const std::byte* hidden) {
  const kernels::Buffer& copy = copies_[layer];
  if (copy.size() == 0) return absl::OkStatus();
  return network_->device->Copy(copy.data(), hidden, copy.size());
}

absl::Status HiddenStates::Read(const std::byte* deepest, int64_t first_row,
                                std::span<float> rows) const {
  const ModelInfo& info = network_->info;
  const bool alone = layers_.size() == 1;
  const size_t count = rows.size() / layers_.size();
  std::vector<std::byte> stored(count * SizeOf(info.dtype));
  std::vector<float> part(alone ? 0 : count);
  for (size_t i = 0; i < layers_.size(); ++i) {
    const auto copy = copies_.find(layers_[i]);
    const std::byte* from = copy == copies_.end() ? deepest : copy->second.data();
    RETURN_IF_ERROR(network_->device->Download(
        stored.data(), from + first_row * info.width * SizeOf(info.dtype), std::ssize(stored)));
    kernels::ToFloat(info.dtype, stored.data(), alone ? rows.data() : part.data(), count);
    if (!alone) PlaceSideBySide(part, info.width, i, rows);
  }
  return absl::OkStatus();
}

void PlaceSideBySide(std::span<const float> part, size_t width, size_t index,
                     std::span<float> joined) {
  const size_t parts = joined.size() / part.size();
  for (size_t first = 0; first < part.size(); first += width) {
    std::copy_n(&part[first], width, &joined[first * parts + index * width]);
  }
}

}  // namespace ringattn::encoder
