#include "encoder/graphs.h"

#include <gtest/gtest.h>

namespace ringattn::encoder {
namespace {

TEST(GraphsPayOff, OnlyForSmallLayersOnASlowHost) {
  constexpr int64_t kWeights = 7'077'888;  // In a layer of BERT-base.
  const ModelInfo bert = {.layers = 12, .layer_weights = 12 * kWeights};
  const auto flops = [](int tokens) { return 2.0 * kWeights * tokens; };
  EXPECT_TRUE(GraphsPayOff(bert, flops(16), absl::Microseconds(35)));
  EXPECT_FALSE(GraphsPayOff(bert, flops(16), absl::Microseconds(22)));
  EXPECT_FALSE(GraphsPayOff(bert, flops(512), absl::Seconds(1)));

  // Its weights alone keep the GPU busy.
  const ModelInfo large = {.layers = 1, .layer_weights = 190'000'000};
  EXPECT_FALSE(GraphsPayOff(large, 2.0 * large.layer_weights, absl::Seconds(1)));
}

}  // namespace
}  // namespace ringattn::encoder
