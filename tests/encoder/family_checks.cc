#include "tests/encoder/family_checks.h"

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {

std::string SmallConfig(const std::string& model_type, const std::string& fields) {
  return absl::StrCat(R"({"model_type": ")", model_type, R"(", "vocab_size": 50,
      "hidden_size": 128, "intermediate_size": 136, "num_hidden_layers": 2,
      "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 302,
      "d_model": 128, "d_ff": 136, "num_layers": 2, "num_heads": 2)",
                      fields.empty() ? "" : ",", fields, "}");
}

void ExpectFamiliesMatchOneCpuRank(EncodeJob job) {
  const std::string families[][2] = {
      {"roberta", ""},
      {"mpnet", ""},
      {"distilbert", ""},
      {"nomic_bert", ""},
      {"new", R"("rope_scaling": {"type": "ntk", "factor": 2})"},
      {"gemma3_text", R"("head_dim": 32, "sliding_window": 20, "sliding_window_pattern": 2)"},
      {"modernbert", R"("local_attention": 32)"},
      {"t5", ""},
      {"t5", R"("feed_forward_proj": "gated-gelu")"},
      {"llama",
       R"("max_position_embeddings": 64, "rope_scaling": {"type": "dynamic", "factor": 2})"},
      {"mistral", R"("sliding_window": 40)"},
      {"qwen2", R"("use_sliding_window": true, "sliding_window": 9, "max_window_layers": 1)"},
      {"qwen3", R"("rope_parameters": {"rope_type": "yarn", "factor": 4})"}};
  job.model.random_weights = true;
  job.model.max_tokens = 300;
  for (const auto& [model_type, fields] : families) {
    SCOPED_TRACE(absl::StrCat(model_type, " ", fields));
    const TempFolder folder;
    folder.Write("config.json", SmallConfig(model_type, fields));
    const EncodeJob plain = {.model = {.max_tokens = 300, .random_weights = true},
                             .pass = {.lengths = job.pass.lengths}};
    ASSERT_OK_AND_ASSIGN(const Encoded want, Encode(folder.path(), plain));
    ASSERT_OK_AND_ASSIGN(const Encoded got, Encode(folder.path(), job));
    const auto error = [](const std::vector<float>& values, const std::vector<float>& expected) {
      return RelativeError(values, std::vector<double>(expected.begin(), expected.end()));
    };
    EXPECT_LE(error(got.hidden, want.hidden), ModelTolerance(*job.model.dtype));
    EXPECT_LE(error(got.pooled, want.pooled), ModelTolerance(*job.model.dtype));
  }
}

void ExpectBatchDoesNotMatter(const EncodeJob& job, int neighbours) {
  const std::string families[][2] = {{"bert", ""},
                                     {"qwen3", R"("intermediate_size": 384)"},
                                     {"modernbert", R"("local_attention": 32)"},
                                     {"t5", ""}};
  ASSERT_OK_AND_ASSIGN(const auto device, kernels::OpenDevice({.kind = job.device}));
  for (const auto& [model_type, fields] : families) {
    const TempFolder folder;
    folder.Write("config.json", SmallConfig(model_type, fields));
    encoder::ModelOptions options = job.model;
    options.random_weights = true;
    ASSERT_OK_AND_ASSIGN(const auto model, encoder::Model::Load(*device, folder.path(), options));
    // The vector of the middle sequence, which is all that its length decides.
    const auto middle =
        [&](const std::vector<int64_t>& lengths) -> absl::StatusOr<std::vector<float>> {
      std::vector<int32_t> ids;
      for (const int64_t length : lengths) {
        for (int i = 0; i < length; ++i) ids.push_back((i * i + length) % 50);
      }
      ASSIGN_OR_RETURN(const auto pass, model->Start({},
                                                     {.lengths = lengths,
                                                      .pooling = encoder::Pooling::kMean,
                                                      .kernel = job.pass.kernel},
                                                     ids));
      for (int layer = 0; layer < pass->layers(); ++layer) RETURN_IF_ERROR(pass->Advance());
      ASSIGN_OR_RETURN(const std::vector<float> all, pass->Pool());
      const auto first = all.begin() + lengths.size() / 2 * model->info().width;
      return std::vector<float>(first, first + model->info().width);
    };
    for (const int64_t length : {1, 19, 270}) {
      std::vector<int64_t> batch(2 * neighbours + 1);
      for (size_t i = 0; i < batch.size(); ++i) batch[i] = 1 + (i + 1) * 113 % 300;
      batch[neighbours] = length;
      ASSERT_OK_AND_ASSIGN(const std::vector<float> alone, middle({length}));
      ASSERT_OK_AND_ASSIGN(const std::vector<float> amid, middle(batch));
      EXPECT_TRUE(alone == amid) << model_type << ", " << length << " tokens";
    }
  }
}

}  // namespace ringattn::test
