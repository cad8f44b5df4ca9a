// A loaded model: what its passes share. It outlives them.
#pragma once

#include <memory>

#include "encoder/architecture.h"
#include "encoder/checkpoint/weights.h"
#include "encoder/encoder.h"
#include "encoder/projection.h"

namespace ringattn::encoder {

struct Network {
  kernels::Device* device = nullptr;
  ModelInfo info;
  Architecture architecture;
  Weights weights;
  Projection projection;
  std::unique_ptr<kernels::EncoderOps> ops;
};

}  // namespace ringattn::encoder
