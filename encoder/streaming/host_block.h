// Weights in host memory, of which all the ranks of a node hold one copy.
#pragma once

#include <cstddef>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/device.h"

namespace ringattn::encoder {

// A pinned copy of `bytes`, at an address that `device` can read and outside its budget. Processes
// of one program and one user that keep the same bytes share the memory, which lasts as long as any
// of them does, however they end.
absl::StatusOr<kernels::Buffer> KeepOnHost(kernels::Device& device,
                                           std::span<const std::byte> bytes);

}  // namespace ringattn::encoder
