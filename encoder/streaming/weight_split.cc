#include "encoder/streaming/weight_split.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"

namespace ringattn::encoder {
namespace {

int64_t BufferBytes(const WeightSizes& sizes) {
  return std::max(std::ranges::max(sizes.layers), sizes.head_tile);
}

absl::Status RefuseBudget(const WeightSizes& sizes, const DeviceRoom& room) {
  return absl::FailedPreconditionError(absl::StrCat(
      "the memory budget is ", room.budget, " bytes, but the model needs at least ",
      room.used + sizes.least() + room.least_job, ": ", sizes.least(), " for its ", sizes.total(),
      " bytes of weights",
      sizes.least() < sizes.total() ? " if they are streamed from host memory, " : ", ", room.used,
      " for its workspace, and ", room.least_job, " for the smallest job"));
}

}  // namespace

int64_t WeightSizes::total() const {
  return std::reduce(layers.begin(), layers.end(), words + output_table + rest);
}

int64_t WeightSizes::least() const { return std::min(total(), rest + 2 * BufferBytes(*this)); }

absl::StatusOr<WeightSplit> SplitWeights(const WeightSizes& sizes, const DeviceRoom& room) {
  const int64_t layers = std::ssize(sizes.layers);
  const int64_t free = room.budget - room.used;
  WeightSplit split = {.streamed = std::vector(layers, false)};
  if (sizes.total() > free && sizes.least() + room.least_job > free) {
    return RefuseBudget(sizes, room);
  }
  if (sizes.total() + room.full_job <= free || sizes.least() == sizes.total()) return split;

  const int64_t spare = free - sizes.least() - std::max(room.budget / 2, room.full_job);
  const int64_t resident = std::clamp<int64_t>(spare / std::ranges::max(sizes.layers), 0, layers);
  split.streams = true;
  split.buffer_bytes = resident < layers ? BufferBytes(sizes) : sizes.head_tile;
  // Resident layers are spread evenly, from the first on, so that copies go on beside them too.
  int64_t on_host = sizes.words + sizes.output_table;
  for (int64_t layer = 0; layer < layers; ++layer) {
    split.streamed[layer] = layer * resident % layers >= resident;
    if (split.streamed[layer]) on_host += sizes.layers[layer];
  }
  if (on_host <= room.host) return split;
  return absl::FailedPreconditionError(
      absl::StrCat("with a memory budget of ", room.budget, " bytes, ", on_host,
                   " bytes of weights must stay in host memory, but the host has ", room.host));
}

}  // namespace ringattn::encoder
