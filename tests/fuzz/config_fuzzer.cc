// The readers of a checkpoint's JSON files. Each line of an input is one file, or none if empty.
#include <array>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "encoder/architecture.h"
#include "encoder/checkpoint/description.h"
#include "tests/encoder/checkpoint.h"
#include "tests/fuzz/fuzz.h"

namespace ringattn::test {
namespace {

constexpr std::array kFiles = {"config.json",
                               "modules.json",
                               "1_Pooling/config.json",
                               "2_Dense/config.json",
                               "sentence_bert_config.json",
                               "config_sentence_transformers.json",
                               "tokenizer_config.json"};

void Check(const std::string& input) {
  const TempFolder folder;
  const std::vector<std::string> lines = absl::StrSplit(input, '\n');
  for (size_t i = 0; i < lines.size() && i < kFiles.size(); ++i) {
    if (!lines[i].empty()) folder.Write(kFiles[i], lines[i]);
  }
  if (const auto settings = encoder::ReadSentenceSettings(folder.path());
      Taken(settings.status())) {
    Require(settings->text.max_tokens > 0, "a sequence may have tokens");
  }
  if (const auto model = encoder::ReadDescription(folder.path(), false); Taken(model.status())) {
    Require(!model->embedding.poolings.empty(), "a model has a pooling");
  }
  const auto config = encoder::Json::ReadObject(folder.path() / "config.json");
  if (!Taken(config.status())) return;
  if (const auto model = encoder::DescribeArchitecture(*config); Taken(model.status())) {
    Require(model->width > 0 && model->words.rows > 0 && !model->layers.empty(),
            "a model has a width, words and layers");
  }
}

}  // namespace
}  // namespace ringattn::test

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  ringattn::test::Check({data, data + size});
  return 0;
}
