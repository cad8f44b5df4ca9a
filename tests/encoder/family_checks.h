// A small model of each family, with random weights. tests/python compares them with transformers.
#pragma once

#include <string>

#include "tests/encoder/harness.h"

namespace ringattn::test {

// A config.json of two layers. `fields` are more members, which replace those of the same name.
std::string SmallConfig(const std::string& model_type, const std::string& fields = "");

// Runs `job`, whose sequences have at most 300 tokens, and compares it with fp32 on one CPU rank.
void ExpectFamiliesMatchOneCpuRank(EncodeJob job);

// Runs a few sequences alone, and then amid so many others on each side, and compares the bits.
void ExpectBatchDoesNotMatter(const EncodeJob& job, int neighbours);

}  // namespace ringattn::test
