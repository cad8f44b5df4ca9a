// Lets the ring's part of 8-bit attention be tested without a GPU.
#pragma once

#include <memory>

#include "kernels/device.h"

namespace ringattn::test {

// A CPU that keeps the contracts of a quantizer and of a kernel that reads pages. Its pages are of
// the real size, but hold plain INT8 in a simpler order, and K alone is centred.
std::unique_ptr<kernels::Device> WithPages(std::unique_ptr<kernels::Device> cpu);

}  // namespace ringattn::test
