// Gives every token's hidden states at the layers that a pass has chosen, side by side.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "encoder/network.h"

namespace ringattn::encoder {

// The pass ends at the deepest state. It has a copy of each other, which later layers overwrite.
class HiddenStates {
 public:
  // For `rows` tokens. It allocates all that the others need.
  static absl::StatusOr<HiddenStates> Create(const Network& network, std::vector<int> layers,
                                             int64_t rows);

  // Queues the copy of a chosen state that is not the deepest.
  absl::Status Keep(int layer, const std::byte* hidden);

  // As Pass::ReadHidden, whose caller has checked the rows.
  absl::Status Read(const std::byte* deepest, int64_t first_row, std::span<float> rows) const;
  int row_width() const { return network_->info.width * static_cast<int>(layers_.size()); }

 private:
  const Network* network_ = nullptr;
  std::vector<int> layers_;
  std::map<int, kernels::Buffer> copies_;
};

// Writes rows of `width` values as part `index` of the longer rows of `joined`.
void PlaceSideBySide(std::span<const float> part, size_t width, size_t index,
                     std::span<float> joined);

}  // namespace ringattn::encoder
