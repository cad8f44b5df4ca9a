// A loaded model: what its passes share. It outlives them.
#pragma once

#include <memory>
#include <optional>

#include "encoder/architecture.h"
#include "encoder/checkpoint/weights.h"
#include "encoder/encoder.h"
#include "encoder/mixture.h"
#include "encoder/readout.h"

namespace ringattn::encoder {

struct Network {
  kernels::Device* device = nullptr;
  ModelInfo info;
  Architecture architecture;
  Weights weights;
  Readout embedding;
  std::optional<Readout> head;
  Function score_function = Function::kIdentity;
  std::unique_ptr<kernels::EncoderOps> ops;
  std::unique_ptr<Mixture> mixture;  // Null without experts.
};

}  // namespace ringattn::encoder
