// The model families, and what their descriptions share. Each computes what transformers' class of
// that name does, and gives a missing field of config.json that class's default.
#pragma once

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "encoder/architecture.h"

namespace ringattn::encoder {

absl::StatusOr<Architecture> DescribeBert(const Json& config);
absl::StatusOr<Architecture> DescribeRoberta(const Json& config);
absl::StatusOr<Architecture> DescribeMpnet(const Json& config);
absl::StatusOr<Architecture> DescribeDistilBert(const Json& config);
absl::StatusOr<Architecture> DescribeNomicBert(const Json& config);
absl::StatusOr<Architecture> DescribeGte(const Json& config);
absl::StatusOr<Architecture> DescribeNew(const Json& config);  // GTE, as its authors' code has it.
absl::StatusOr<Architecture> DescribeModernBert(const Json& config);
absl::StatusOr<Architecture> DescribeT5(const Json& config);
absl::StatusOr<Architecture> DescribeLlama(const Json& config);
absl::StatusOr<Architecture> DescribeMistral(const Json& config);
absl::StatusOr<Architecture> DescribeQwen2(const Json& config);
absl::StatusOr<Architecture> DescribeQwen3(const Json& config);
absl::StatusOr<Architecture> DescribeGemma3(const Json& config);
absl::StatusOr<Architecture> DescribeMixtral(const Json& config);
absl::StatusOr<Architecture> DescribeQwen3Moe(const Json& config);

// Give the layers of a dense decoder their experts.
absl::Status AddMixtralExperts(const Json& config, Architecture& model);
absl::Status AddQwen3Experts(const Json& config, Architecture& model);

// The heads for sequence classification.
absl::StatusOr<ReadoutSpec> DescribeBertHead(const Json& config, int width, int labels);
absl::StatusOr<ReadoutSpec> DescribeRobertaHead(const Json& config, int width, int labels);
absl::StatusOr<ReadoutSpec> DescribeDistilBertHead(const Json& config, int width, int labels);
absl::StatusOr<ReadoutSpec> DescribeModernBertHead(const Json& config, int width, int labels);
absl::StatusOr<ReadoutSpec> DescribeDecoderHead(const Json& config, int width, int labels);

struct Sizes {
  int width = 768;
  int inner = 3072;
  int layers = 12;
  int heads = 12;
  int64_t words = 30522;
  int64_t positions = 512;
};

// A family's own names for the fields that hold its sizes.
struct SizeNames {
  const char* width = "hidden_size";
  const char* inner = "intermediate_size";
  const char* layers = "num_hidden_layers";
  const char* heads = "num_attention_heads";
};

// Under their usual names, or else under `names`.
absl::StatusOr<Sizes> ParseSizes(const Json& config, const Sizes& defaults,
                                 const SizeNames& names = {});

// A setting that has two names. It refuses values that differ.
absl::StatusOr<Json> Either(const Json& usual, const Json& other);

// Heads that share out the width equally, each with keys of its own.
absl::StatusOr<AttentionSpec> SplitIntoHeads(const Json& config, const Sizes& sizes);

absl::StatusOr<float> ParseEpsilon(const Json& field, double fallback);

// `name` is `field`'s value, or follows from it.
absl::StatusOr<kernels::Activation> ActivationNamed(const Json& field, const std::string& name);
absl::StatusOr<kernels::Activation> ParseActivation(const Json& field, const std::string& fallback);
Function FunctionOf(kernels::Activation activation);

// Gives each of the model's layers one of two kinds: as `layer_types` says, or else as `slides`
// does.
absl::Status AssignKinds(const Json& layer_types, absl::FunctionRef<bool(int layer)> slides,
                         const AttentionKind& full, const AttentionKind& sliding,
                         Architecture& model);

}  // namespace ringattn::encoder
