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
absl::StatusOr<Architecture> DescribeModernBert(const Json& config);
absl::StatusOr<Architecture> DescribeT5(const Json& config);
absl::StatusOr<Architecture> DescribeLlama(const Json& config);
absl::StatusOr<Architecture> DescribeMistral(const Json& config);
absl::StatusOr<Architecture> DescribeQwen2(const Json& config);
absl::StatusOr<Architecture> DescribeQwen3(const Json& config);

// The fields that all but T5 name alike.
struct Sizes {
  int width = 768;
  int inner = 3072;
  int layers = 12;
  int heads = 12;
  int64_t words = 30522;
  int64_t positions = 512;
};
absl::StatusOr<Sizes> ParseSizes(const Json& config, const Sizes& defaults);

// Heads that share out the width equally, each with keys of its own.
absl::StatusOr<AttentionSpec> SplitIntoHeads(const Json& config, const Sizes& sizes);

absl::StatusOr<float> ParseEpsilon(const Json& field, double fallback);

// `name` is `field`'s value, or follows from it.
absl::StatusOr<kernels::Activation> ActivationNamed(const Json& field, const std::string& name);
absl::StatusOr<kernels::Activation> ParseActivation(const Json& field, const std::string& fallback);

// Gives each of the model's layers one of two kinds: as `layer_types` says, or else as `slides`
// does.
absl::Status AssignKinds(const Json& layer_types, absl::FunctionRef<bool(int layer)> slides,
                         const AttentionKind& full, const AttentionKind& sliding,
                         Architecture& model);

}  // namespace ringattn::encoder
