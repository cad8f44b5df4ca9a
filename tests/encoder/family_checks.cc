#include "tests/encoder/family_checks.h"

#include "absl/strings/str_cat.h"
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

}  // namespace ringattn::test
