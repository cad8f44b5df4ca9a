#include "tests/encoder/family_checks.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

using encoder::ModelInfo;

absl::StatusOr<ModelInfo> Load(const std::string& model_type, const std::string& fields,
                               int64_t max_tokens = 0) {
  const TempFolder folder;
  folder.Write("config.json", SmallConfig(model_type, fields));
  ASSIGN_OR_RETURN(const auto device, kernels::OpenDevice({}));
  ASSIGN_OR_RETURN(const auto model,
                   encoder::Model::Load(*device, folder.path(),
                                        {.max_tokens = max_tokens, .random_weights = true}));
  return model->info();
}

TEST(FamilyTest, EveryFamilyRunsOnAMeshWithinItsMemory) {
  ExpectFamiliesMatchOneCpuRank(
      {.model = {.dtype = DType::kF32},
       .pass = {.lengths = {130, 1, 77}, .layout = {{2, 2}, internal::TokenOrder::kZigzag}}});
}

TEST(FamilyTest, EveryFamilyRunsIn16BitsPastOneChunk) {
  ExpectFamiliesMatchOneCpuRank(
      {.model = {.dtype = DType::kBF16}, .pass = {.lengths = std::vector<int64_t>(30, 71)}});
}

TEST(FamilyTest, BatchInvariantModelsIgnoreTheBatch) {
  ExpectBatchDoesNotMatter({.model = {.batch_invariant = true}}, /*neighbours=*/2);
}

TEST(FamilyTest, LayersAreCountedByKind) {
  ASSERT_OK_AND_ASSIGN(const ModelInfo info, Load("modernbert", R"("num_hidden_layers": 5)"));
  ASSERT_EQ(info.layer_kinds.size(), 2);
  EXPECT_EQ(info.layer_kinds[0].layers, 2);
  EXPECT_FALSE(info.layer_kinds[0].attention.window);
  EXPECT_EQ(info.layer_kinds[1].layers, 3);
  EXPECT_EQ(info.layer_kinds[1].attention.window->right, 64);
}

TEST(FamilyTest, MistralsWindowIsOnUnlessItIsNull) {
  ASSERT_OK_AND_ASSIGN(const ModelInfo missing, Load("mistral", ""));
  EXPECT_EQ(missing.layer_kinds.at(0).attention.window->left, 4095);
  ASSERT_OK_AND_ASSIGN(const ModelInfo null, Load("mistral", R"("sliding_window": null)"));
  EXPECT_FALSE(null.layer_kinds.at(0).attention.window);
}

TEST(FamilyTest, EitherFlagMakesADecoderBidirectional) {
  for (const char* flag : {R"("is_causal": false)", R"("use_bidirectional_attention": true)"}) {
    ASSERT_OK_AND_ASSIGN(const ModelInfo info, Load("llama", flag));
    EXPECT_FALSE(info.layer_kinds.at(0).attention.causal) << flag;
  }
}

TEST(FamilyTest, OnlyATableOfPositionsEnds) {
  ASSERT_OK_AND_ASSIGN(const ModelInfo roberta, Load("xlm-roberta", ""));
  EXPECT_EQ(roberta.max_tokens, 300);
  EXPECT_TRUE(
      FailsWith(Load("xlm-roberta", "", 301), absl::StatusCode::kInvalidArgument, "300 positions"));
  ASSERT_OK_AND_ASSIGN(const ModelInfo qwen, Load("qwen3", ""));
  EXPECT_EQ(qwen.max_tokens, 302);
  for (const char* model_type : {"qwen3", "t5"}) {
    ASSERT_OK_AND_ASSIGN(const ModelInfo raised, Load(model_type, "", 1 << 20));
    EXPECT_EQ(raised.max_tokens, 1 << 20);
  }
}

TEST(FamilyTest, SettingsThatCannotRunAreNamed) {
  const std::string cases[][3] = {
      {"llama", R"("rope_scaling": {"type": "longrope"})", R"(rope_scaling.type is "longrope")"},
      {"qwen3", R"("rope_parameters": {"rope_type": "su"})", "default, linear, dynamic, yarn"},
      {"modernbert", R"("rope_parameters": {"sliding_attention": {"rope_type": "x"}})",
       R"(rope_parameters.sliding_attention.rope_type is "x")"},
      {"llama", R"("rope_scaling": "linear")", "must be an object"},
      {"llama", R"("rope_scaling": {"type": "linear"})", "rope_scaling.factor is missing"},
      {"llama", R"("rope_scaling": {"type": "yarn", "factor": -2})", "factor is -2"},
      {"llama", R"("rope_theta": 1)", "rope_theta is 1"},
      {"llama", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor is 0.5"},
      {"qwen3", R"("head_dim": 7)", "head_dim is 7, but rotary positions need an even"},
      {"qwen3", R"("head_dim": 512)", "head_dim is 512"},
      {"qwen2", R"("num_key_value_heads": 3)", "num_key_value_heads is 3, but must divide"},
      {"qwen2", R"("layer_types": ["full_attention"])", "num_hidden_layers is 2"},
      {"qwen2", R"("layer_types": ["full_attention", "mamba"])", R"(layer_types[1] is "mamba")"},
      {"qwen2", R"("layer_types": ["full_attention", "sliding_attention"])", "no sliding window"},
      {"mistral", R"("sliding_window": 0)", "sliding_window is 0"},
      {"t5", R"("feed_forward_proj": "gated-mish")", R"(feed_forward_proj is "gated-mish")"},
      {"t5", R"("relative_attention_max_distance": 8)", "a quarter of the 32 buckets"},
      {"roberta", R"("pad_token_id": 301)", "positions start at pad_token_id + 1"}};
  for (const auto& [model_type, fields, message] : cases) {
    EXPECT_TRUE(FailsWith(Load(model_type, fields), absl::StatusCode::kInvalidArgument, message));
  }
}

}  // namespace
}  // namespace ringattn::test
