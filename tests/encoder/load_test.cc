#include <cmath>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "encoder/checkpoint/tensors.h"
#include "kernels/encoder/fp8.h"
#include "tests/encoder/harness.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

using encoder::ModelInfo;
using encoder::Pooling;

constexpr char kOldModules[] = R"([
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    {"path": "2_Normalize", "type": "sentence_transformers.models.Normalize"}])";
constexpr char kNewModules[] = R"([
    {"path": "", "type": "sentence_transformers.base.modules.transformer.Transformer"},
    {"path": "1_Pooling",
     "type": "sentence_transformers.sentence_transformer.modules.pooling.Pooling"}])";

class LoadTest : public testing::Test {
 protected:
  LoadTest() { bert_.Save(folder_); }

  void Write(const std::string& name, const std::string& bytes) { folder_.Write(name, bytes); }
  void Remove(const std::string& name) { std::filesystem::remove(folder_.path() / name); }

  absl::StatusOr<ModelInfo> Load(const encoder::ModelOptions& options = {}) {
    ASSIGN_OR_RETURN(const auto device, kernels::OpenDevice({}));
    ASSIGN_OR_RETURN(const auto model, encoder::Model::Load(*device, folder_.path(), options));
    return model->info();
  }

  testing::AssertionResult Refused(const std::string& text,
                                   const encoder::ModelOptions& options = {}) {
    return FailsWith(Load(options), absl::StatusCode::kInvalidArgument, text);
  }

  std::vector<float> Pooled(std::optional<Pooling> pooling = std::nullopt) {
    const absl::StatusOr<Encoded> encoded =
        Encode(folder_.path(), {.pass = {.lengths = {12}, .pooling = pooling}});
    EXPECT_OK(encoded);
    return encoded.ok() ? encoded->pooled : std::vector<float>();
  }

  const TinyBert bert_;
  const TempFolder folder_;
};

TEST_F(LoadTest, PlainCheckpointIsMeanPooledUpToItsPositions) {
  ASSERT_OK_AND_ASSIGN(const ModelInfo info, Load());
  EXPECT_EQ(info.architecture, "bert");
  EXPECT_EQ(info.dtype, DType::kF32);
  EXPECT_EQ(info.max_tokens, TinyBert::kPositions);
  EXPECT_EQ(info.pooling, Pooling::kMean);
  EXPECT_FALSE(info.normalize);
  EXPECT_EQ(info.tokenizer_json, "");
}

TEST_F(LoadTest, PrefixedOldNamesAndOtherTypesGiveTheSameResult) {
  const std::vector<float> want = Pooled();
  Tensors renamed = {{"cls.predictions.bias", {{2}, {1, 2}}}};
  for (const auto& [name, tensor] : bert_.Weights()) {
    renamed["bert." + absl::StrReplaceAll(name, {{"Norm.weight", "Norm.gamma"},
                                                 {"Norm.bias", "Norm.beta"}})] = tensor;
  }
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    Write("model.safetensors", Safetensors(renamed, dtype));
    EXPECT_EQ(Pooled(), want) << Name(dtype);
  }
}

TEST_F(LoadTest, ShardsAreReadThroughTheirIndex) {
  const std::vector<float> want = Pooled();
  Remove("model.safetensors");
  std::map<std::string, Tensors> shards;
  std::string entries;
  for (const auto& [name, tensor] : bert_.Weights()) {
    const std::string file = name.ends_with("bias") ? "a.safetensors" : "b.safetensors";
    shards[file][name] = tensor;
    absl::StrAppend(&entries, entries.empty() ? "" : ",", "\"", name, "\":\"", file, "\"");
  }
  for (const auto& [file, tensors] : shards) Write(file, Safetensors(tensors));
  Write("model.safetensors.index.json", R"({"weight_map": {)" + entries + "}}");
  EXPECT_EQ(Pooled(), want);

  Write("a.safetensors", Safetensors({}));
  EXPECT_TRUE(Refused(R"(is "a.safetensors", but that file has no such tensor)"));
  Remove("a.safetensors");
  EXPECT_TRUE(Refused("a.safetensors: No such file"));
  Write("model.safetensors.index.json", R"({"weight_map": {"x": "../a.safetensors"}})");
  EXPECT_TRUE(Refused("must be a file in the same folder"));
}

TEST_F(LoadTest, BrokenSafetensorsAreRefused) {
  const std::string whole = Safetensors(bert_.Weights());
  const auto one_tensor = [](const std::string& fields) {
    return SafetensorsWithHeader(R"({"t": {)" + fields + "}}", std::string(8, '\0'));
  };
  const std::pair<std::string, std::string> cases[] = {
      {"", "is cut off: it has 0 bytes"},
      {whole.substr(0, 100), "is cut off: it has 100 bytes"},
      {whole.substr(0, whole.size() - 1), "is cut off"},
      {whole + "x", "is too long"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {std::string(64, '\xFF'), "is not a safetensors file"},
      {SafetensorsWithHeader("{\"\xFF", ""), "is not valid JSON"},
      {SafetensorsWithHeader("[]", ""), "must be an object"},
      {one_tensor(R"("dtype": "X9", "shape": [2], "data_offsets": [0, 8])"), R"(t.dtype is "X9")"},
      {one_tensor(R"("dtype": "F32", "shape": [3], "data_offsets": [0, 8])"), "take 12 bytes"},
      {one_tensor(R"("dtype": "F32", "shape": [-2], "data_offsets": [0, 8])"), "shape[0] is -2"},
      {one_tensor(R"("dtype": "F32", "shape": [1], "data_offsets": [4, 8])"), "starts at offset 4"},
      {one_tensor(R"("dtype": "F32", "shape": [2])"), "t.data_offsets is missing"},
      {one_tensor(R"("dtype": "F32", "shape": [4611686018427387906], "data_offsets": [0, 8])"),
       "no file is that large"},
      {absl::StrReplaceAll(whole, {{"\"F32\"", "\"I32\""}}), "is I32, but weights must be"},
  };
  for (const auto& [bytes, message] : cases) {
    Write("model.safetensors", bytes);
    EXPECT_TRUE(Refused(message));
  }
  Remove("model.safetensors");
  Write("pytorch_model.bin", "");
  EXPECT_TRUE(Refused("convert pytorch_model.bin"));
}

TEST_F(LoadTest, BadConfigFieldsAreNamed) {
  const std::string cases[][3] = {
      {"model_type", R"("mamba")", R"(model_type is "mamba", but the supported architectures)"},
      {"model_type", "null", "model_type is null"},
      {"hidden_act", R"("mish")", R"(hidden_act is "mish")"},
      {"position_embedding_type", R"("relative_key")", R"(is "relative_key")"},
      {"quantization_config", R"({"bits": 4})", "quantised"},
      {"num_attention_heads", "5", "num_attention_heads is 5, but must divide"},
      {"num_attention_heads", "0", "num_attention_heads is 0"},
      {"hidden_size", R"("24")", R"(hidden_size is "24")"},
      {"vocab_size", "18446744073709551615", "vocab_size is 18446744073709551615"},
      {"vocab_size", std::string(100000, '[') + std::string(100000, ']'), "vocab_size is an array"},
      {"layer_norm_eps", "-1", "layer_norm_eps is -1"},
      {"vocab_size", "51", "has shape [50, 24], but config.json calls for [51, 24]"},
      {"num_hidden_layers", "3", "no encoder.layer.2.attention.self.query.weight"},
      {"hidden_size", "", "config.json is not valid JSON: parse error at line 2"},
  };
  for (const auto& [field, value, message] : cases) {
    Write("config.json", bert_.Config({{field, value}}));
    EXPECT_TRUE(Refused(message));
  }
  Remove("config.json");
  EXPECT_TRUE(Refused("config.json: No such file"));
}

TEST_F(LoadTest, TextFilesMayHaveAMarkOrBeUtf16) {
  const std::u16string text = u"\uFEFF{\"prompts\": {\"query\": \"\u00E9\U0001F600\"}}\r\n";
  std::string little;
  std::string big;
  for (const char16_t unit : text) {
    little += {static_cast<char>(unit), static_cast<char>(unit >> 8)};
    big += {static_cast<char>(unit >> 8), static_cast<char>(unit)};
  }
  Write("config.json", "\xEF\xBB\xBF" + bert_.Config());
  Write("tokenizer.json", "\xEF\xBB\xBF{}");
  for (const std::string& bytes : {little, big, little.substr(2), big.substr(2)}) {
    Write("config_sentence_transformers.json", bytes);
    ASSERT_OK_AND_ASSIGN(const ModelInfo info, Load());
    EXPECT_EQ(info.prompts.at("query"), "\xC3\xA9\xF0\x9F\x98\x80");
    EXPECT_EQ(info.tokenizer_json, "{}");
  }
  Write("config_sentence_transformers.json", little + "x");
  EXPECT_TRUE(Refused("is not valid UTF-16LE"));
}

TEST_F(LoadTest, OldSentenceTransformersFiles) {
  Write("modules.json", kOldModules);
  Write("1_Pooling/config.json",
        R"({"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false})");
  Write("sentence_bert_config.json", R"({"max_seq_length": 128, "do_lower_case": true})");
  Write("tokenizer_config.json", R"({"model_max_length": 200})");
  ASSERT_OK_AND_ASSIGN(const ModelInfo info, Load());
  EXPECT_EQ(info.max_tokens, 128);
  EXPECT_TRUE(info.lowercase);

  // Only the checkpoint's own pooling is normalised.
  std::vector<float> want = Pooled(Pooling::kCls);
  const double length = std::sqrt(std::inner_product(want.begin(), want.end(), want.begin(), 0.0));
  EXPECT_GT(length, 2);
  for (float& value : want) value /= length;
  EXPECT_THAT(Pooled(), testing::Pointwise(testing::FloatNear(1e-6), want));
}

TEST_F(LoadTest, NewSentenceTransformersFiles) {
  Write("modules.json", kNewModules);
  Write("1_Pooling/config.json", R"({"pooling_mode": "lasttoken", "include_prompt": false})");
  Write("tokenizer_config.json", R"({"model_max_length": 200})");
  Write("config_sentence_transformers.json",
        R"({"prompts": {"query": "q: ", "document": ""}, "default_prompt_name": "query"})");
  ASSERT_OK_AND_ASSIGN(const ModelInfo info, Load());
  EXPECT_EQ(info.max_tokens, 200);
  EXPECT_EQ(info.prompts.at(info.default_prompt_name), "q: ");
  EXPECT_TRUE(info.exclude_prompt);
  EXPECT_EQ(Pooled(), Pooled(Pooling::kLast));
}

TEST_F(LoadTest, SeveralPoolingsStandEndToEnd) {
  Write("modules.json", kNewModules);
  Write("1_Pooling/config.json",
        R"({"pooling_mode_lasttoken": true, "pooling_mode_max_tokens": true})");
  std::vector<float> want = Pooled(Pooling::kMax);
  std::ranges::copy(Pooled(Pooling::kLast), std::back_inserter(want));
  EXPECT_EQ(Pooled(), want);
}

TEST_F(LoadTest, PythonsNumbersAreReadOutsideStrings) {
  Write("tokenizer_config.json", R"({"model_max_length": Infinity, "a": [NaN, -Infinity]})");
  Write("config_sentence_transformers.json", R"({"prompts": {"query": "\"NaN Infinity"}})");
  ASSERT_OK_AND_ASSIGN(const ModelInfo info, Load());
  EXPECT_EQ(info.max_tokens, TinyBert::kPositions);
  EXPECT_EQ(info.prompts.at("query"), "\"NaN Infinity");
}

TEST_F(LoadTest, DenseModuleComesBeforeShorteningAndNormalising) {
  Write("modules.json", absl::StrReplaceAll(kOldModules, {{R"({"path": "2_)", R"(
      {"path": "dense", "type": "sentence_transformers.models.Dense"}, {"path": "2_)"}}));
  Write("1_Pooling/config.json", "{}");
  Write("dense/config.json", R"({"in_features": 24, "out_features": 3})");
  std::vector<float> weight(3 * 24);  // Picks values 5, 0 and 1.
  weight[5] = weight[24] = weight[2 * 24 + 1] = 1;
  Write("dense/model.safetensors",
        Safetensors({{"linear.weight", {{3, 24}, weight}}, {"linear.bias", {{3}, {0, 0.5, 0}}}}));
  ASSERT_OK_AND_ASSIGN(const ModelInfo info, Load());
  EXPECT_EQ(info.embedding_width, 3);

  const std::vector<float> mean = Pooled(Pooling::kMean);
  ASSERT_EQ(mean.size(), 24);
  const float x = std::tanh(mean[5]);
  const float y = std::tanh(mean[0] + 0.5F);
  // More spans than one round of the product takes.
  EncodeJob job = {.pass = {.lengths = {12}, .spans = {300, {0, 0, 12}}, .dimensions = 2}};
  ASSERT_OK_AND_ASSIGN(const Encoded got, Encode(folder_.path(), job));
  ASSERT_EQ(got.pooled.size(), 600);
  for (int i = 0; i < 600; ++i) {
    EXPECT_NEAR(got.pooled[i], (i % 2 == 0 ? x : y) / std::hypot(x, y), 1e-6);
  }

  const std::string configs[][2] = {
      {R"({"in_features": 25, "out_features": 3})", "the module before it gives 24 values"},
      {R"({"in_features": 24, "out_features": 4})", "linear.weight has shape [3, 24]"},
      {R"({"in_features": 24})", "out_features is missing"},
      {R"({"in_features": 24, "out_features": 3, "activation_function": "x.Mish"})", "x.Mish"},
      {R"({"use_residual": true})", "use_residual is true"},
      {R"({"module_input_name": "token_embeddings"})", "token_embeddings"}};
  for (const auto& [config, message] : configs) {
    Write("dense/config.json", config);
    EXPECT_TRUE(Refused(message));
  }
}

TEST_F(LoadTest, TransformerMayHaveItsOwnFolder) {
  Remove("config.json");
  Remove("model.safetensors");
  Write("0_Transformer/config.json", bert_.Config());
  Write("0_Transformer/model.safetensors", Safetensors(bert_.Weights()));
  Write("modules.json",
        R"([{"path": "0_Transformer", "type": "sentence_transformers.models.Transformer"}])");
  EXPECT_OK(Load());
}

TEST_F(LoadTest, UnsupportedSentenceSettingsAreNamed) {
  Write("modules.json", kOldModules);
  const std::string poolings[][2] = {
      {R"({"pooling_mode_max_tokens": 1})", "pooling_mode_max_tokens is 1"},
      {R"({"pooling_mode": "median"})", R"(pooling_mode is "median")"},
      {R"({"pooling_mode": []})", "pooling_mode is []"},
      {R"({"pooling_mode": ["cls", "min"]})", R"(pooling_mode[1] is "min")"}};
  for (const auto& [config, message] : poolings) {
    Write("1_Pooling/config.json", config);
    EXPECT_TRUE(Refused(message));
  }
  Write("1_Pooling/config.json", "{}");
  Write("tokenizer.json", R"({"model": )");
  EXPECT_TRUE(Refused("tokenizer.json is not valid JSON"));
  Write("modules.json", absl::StrReplaceAll(kOldModules, {{"Normalize", "LSTM"}}));
  EXPECT_TRUE(Refused(R"([2].type is "sentence_transformers.models.LSTM")"));
  Write("modules.json", absl::StrReplaceAll(kOldModules, {{"1_Pooling", "../x"}}));
  EXPECT_TRUE(Refused("inside the checkpoint's folder"));
  Write("config_sentence_transformers.json", R"({"default_prompt_name": "passage"})");
  EXPECT_TRUE(Refused(R"(default_prompt_name is "passage")"));
}

TEST_F(LoadTest, MaxTokensChangesTheLimitAsFarAsPositionsAllow) {
  Write("tokenizer_config.json", R"({"model_max_length": 1000000000000000019884624838656})");
  ASSERT_OK_AND_ASSIGN(const ModelInfo unlimited, Load());
  EXPECT_EQ(unlimited.max_tokens, TinyBert::kPositions);

  Write("sentence_bert_config.json", R"({"max_seq_length": 128})");
  for (const int64_t limit : {5, 300}) {
    ASSERT_OK_AND_ASSIGN(const ModelInfo info, Load({.max_tokens = limit}));
    EXPECT_EQ(info.max_tokens, limit);
  }
  EXPECT_TRUE(Refused("max_tokens is 301, but the model has 300 positions", {.max_tokens = 301}));
}

TEST_F(LoadTest, RandomWeightsNeedOnlyTheConfigAndAgreeAcrossRanks) {
  Remove("model.safetensors");
  EncodeJob job = {.model = {.random_weights = true}, .pass = {.lengths = {30}}};
  ASSERT_OK_AND_ASSIGN(const Encoded alone, Encode(folder_.path(), job));
  job.pass.layout.mesh.ring_size = 2;
  ASSERT_OK_AND_ASSIGN(const Encoded ring, Encode(folder_.path(), job));
  EXPECT_THAT(ring.hidden, testing::Pointwise(testing::FloatNear(1e-5), alone.hidden));
}

TEST(StoredFp8Test, TheScaleOfAnEmptyOrTinyBlockCostsItsRowNoPrecision) {
  constexpr float kScale = 0x1p-16F;
  const encoder::TensorView view = {
      .columns = 5, .scales = {1, kScale, 0x1p-4F}, .block = {.columns = 2}};
  const std::vector<float> row = {0, 0, 1.125F * kScale, -448 * kScale, 0x1p-13F};
  const float scale = view.Fp8ScaleOf(0, row);
  std::vector<uint8_t> codes(row.size());
  kernels::ToFp8(row, scale, codes.data());
  for (size_t i = 0; i < row.size(); ++i) EXPECT_EQ(scale * kernels::FromFp8(codes[i]), row[i]);
}

TEST(StoredFp8Test, ARowWithOneScaleKeepsItEvenIfItsValuesAreSmall) {
  const encoder::TensorView view = {.columns = 2, .scales = {3, 5, 0}, .block = {.rows = 1}};
  EXPECT_EQ(view.Fp8ScaleOf(1, std::vector<float>{5, -10}), 5);
  EXPECT_GT(view.Fp8ScaleOf(2, std::vector<float>{0, 0}), 0);
}

}  // namespace
}  // namespace ringattn::test
