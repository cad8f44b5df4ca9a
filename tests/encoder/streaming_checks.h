// Streamed weights against resident ones.
#pragma once

#include <string>

#include "encoder/encoder.h"

namespace ringattn::test {

// Loads a random language model of 16 layers, whose config.json has these `fields`, once resident
// and once in a budget that is smaller than its weights. Passes of each kind must then give the
// same bits: alone, taking turns by the layer, and with other passes in each of their pauses.
void ExpectStreamingKeepsTheBits(DeviceKind kind, encoder::ModelOptions options,
                                 const std::string& model_type, const std::string& fields);

}  // namespace ringattn::test
