#include "tests/encoder/streaming_checks.h"
#include "tests/support/reference.h"
#include "tests/support/status_matchers.h"

namespace ringattn::test {
namespace {

// A layer's copy takes far longer than its arithmetic, so a kernel that did not wait would fail.
constexpr char kWide[] = R"("hidden_size": 1024, "num_attention_heads": 8, "head_dim": 128,)";

void ExpectOnGpu(const encoder::ModelOptions& options, const char* model_type, const char* fields) {
  ExpectStreamingKeepsTheBits(DeviceKind::kCuda, options, model_type, std::string(kWide) + fields);
}

TEST(StreamingGpuTest, KeepsTheBitsWithATiedHead) {
  SKIP_WITHOUT_GPU();
  ExpectOnGpu({}, "qwen3", R"("intermediate_size": 2048, "tie_word_embeddings": true)");
}

TEST(StreamingGpuTest, KeepsTheBitsInFp8) {
  SKIP_WITHOUT_GPU();
  ExpectOnGpu({.fp8 = true}, "qwen3", R"("intermediate_size": 4096)");
}

TEST(StreamingGpuTest, KeepsTheBitsOfExperts) {
  SKIP_WITHOUT_GPU();
  ExpectOnGpu({}, "mixtral", R"("intermediate_size": 512, "num_local_experts": 8)");
}

}  // namespace
}  // namespace ringattn::test
