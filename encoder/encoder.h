// An encoder model on one rank. Every rank holds all the weights, and a shard of the tokens.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "ringattn/plan/sharding.h"
#include "ringattn/transports/transport.h"

namespace ringattn::encoder {

// As the public API's, which describes them. The last three give the output of a head.
enum class Pooling {
  kCls,
  kMean,
  kLast,
  kNone,
  kMax,
  kWeightedMean,
  kSqrtMean,
  kLogits,
  kScores,
  kLogprobs
};

// Layers that attend alike.
struct LayerKind {
  AttentionSpec attention;  // Without lengths, and without the values of a bias.
  int layers = 0;
};

// Where a rank keeps the weights.
struct WeightBytes {
  int64_t resident = 0;
  int64_t streamed = 0;  // In host memory.
  int64_t per_pass = 0;  // What a pass through all the layers copies to the device.
  double per_second = 0;
};

// What the coordinator and clients need to know of a checkpoint.
struct ModelInfo {
  std::string architecture;
  std::string fingerprint;  // Of the files that were read, and of the options.
  DType dtype = DType::kF32;
  int64_t vocab_size = 0;
  int token_types = 1;
  int64_t max_tokens = 0;
  int width = 0;            // Of a hidden state.
  int embedding_width = 0;  // Of the checkpoint's own pooled output.
  int layers = 0;
  std::vector<LayerKind> layer_kinds;  // Those without a window come first.
  int64_t layer_weights = 0;           // In all the matrices that a token is multiplied by.
  std::optional<Pooling> pooling;      // The checkpoint's own, unless it joins several.
  bool normalize = false;
  bool exclude_prompt = false;  // Whether the checkpoint pools only the tokens after its prompt.
  bool lowercase = false;       // Whether text is lower-cased before the tokenizer sees it.
  std::string tokenizer_json;   // Empty if the checkpoint has none.
  std::map<std::string, std::string> tokenizer_files;  // The others, by name.
  std::map<std::string, std::string> prompts;
  std::string default_prompt_name;
  std::vector<std::string> labels;  // Of the logits. Empty without a head.
  std::string score_activation;
  bool classifier = false;  // Whether it was trained for its scores.
  std::string revision;     // The hub's commit, if the folder is one.
  std::vector<std::string> warnings;
  std::string logprobs_obstacle;  // Why it gives no log-probabilities. Empty if it does.

  // A pass needs at most fixed_bytes + bytes_per_token * (most tokens on one rank) +
  // bytes_per_chunk_token * (those tokens, up to chunk_tokens) + bytes_per_sequence * sequences *
  // ranks of device memory, beside ExecutorBytes for each layer kind.
  int64_t fixed_bytes = 0;
  int64_t bytes_per_token = 0;
  int64_t bytes_per_sequence = 0;
  int64_t bytes_per_chunk_token = 0;
  int64_t chunk_tokens = 0;

  WeightBytes weight_bytes;

  bool fp8 = false;  // Whether its matrices are multiplied in FP8, or at least some.
  bool batch_invariant = false;
  // If above 0, the rotary frequencies of a longer sequence depend on its length.
  int64_t rescaled_from = 0;
};

// INVALID_ARGUMENT unless there is a sequence, and the model takes each length.
absl::Status CheckLengths(const ModelInfo& info, std::span<const int64_t> lengths);

// Refuses what Model::Load would for any file but the weights, which need not be there.
absl::Status CheckCheckpoint(const std::filesystem::path& folder);

struct ModelOptions {
  std::optional<DType> dtype;   // By default fp32 on a CPU, and 16 bits on a GPU.
  int64_t max_tokens = 0;       // 0: the checkpoint's own limit.
  bool random_weights = false;  // For benchmarks: only config.json is read.
  bool fp8 = false;             // Multiplies in FP8 where it can, and else adds a warning.
  // A sequence gives the same bits in any batch. A pass that could not keep that is refused.
  bool batch_invariant = false;
};

// The tokens of one sequence from `begin` up to `end`.
struct Span {
  int64_t sequence = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

class Prefix;

struct PassOptions {
  std::vector<int64_t> lengths;  // Of the whole sequences. Each is at least 1.
  internal::Layout layout;
  std::optional<Pooling> pooling;  // By default the checkpoint's own, with its later modules.
  KernelKind kernel = KernelKind::kAuto;
  std::vector<Span> spans;   // Each is pooled to a vector. If empty, each whole sequence is.
  int dimensions = 0;        // If above 0, the leading values that are kept before normalisation.
  std::optional<Sage> sage;  // For every layer. No rank may have a SageObstacle.
  std::vector<int32_t> token_types;  // Of this rank's tokens, as their ids. If empty, all are 0.
  // The hidden states whose results stand side by side. 0 is the embeddings. If empty, the last.
  // Without pooling, each but the deepest takes a copy of this rank's rows.
  std::vector<int> layers;
  // For kLogprobs: the id after each range of this rank's shard, or -1 at the end of a sequence.
  std::vector<int32_t> following_ids;
  bool predict_next = false;  // As the public API's.
  // Each outlives the pass. A pass of one sequence may leave its K and V in `fills`, and then gives
  // no result. The sequences of one that `follows` a prefix begin at `first_position`, and see the
  // prefix's tokens before that. Each of its layers runs after that layer of the prefix.
  Prefix* fills = nullptr;
  const Prefix* follows = nullptr;
  int64_t first_position = 0;

  bool pools() const { return pooling != Pooling::kNone && pooling != Pooling::kLogprobs; }
};

// One batch on its way through the model. Passes of one model may interleave between layers, if
// every rank does so in the same order.
class Pass {
 public:
  virtual ~Pass() = default;

  virtual int layers() const = 0;  // That it runs. At least 1.
  virtual KernelKind kernel() const = 0;

  // Collective. Queues the next layer, and may wait for those before it.
  virtual absl::Status Advance() = 0;

  // Collective, after the last layer. Gives every rank all the vectors, end to end.
  virtual absl::StatusOr<std::vector<float>> Pool() = 0;

  // After the last layer: the hidden states of this rank's rows from `first_row` on. Under
  // kLogprobs a row has the log-probability of the token after it instead, or 0 if there is none.
  virtual absl::Status ReadHidden(int64_t first_row, std::span<float> rows) = 0;
  virtual int row_width() const = 0;
};

class Model {
 public:
  // INVALID_ARGUMENT names the file and the field of a checkpoint that is broken or unknown.
  static absl::StatusOr<std::unique_ptr<Model>> Load(kernels::Device& device,
                                                     const std::filesystem::path& folder,
                                                     const ModelOptions& options);
  virtual ~Model() = default;

  virtual const ModelInfo& info() const = 0;

  // `ids` are this rank's tokens, in the order of ShardOf. Reserves all memory, and does not
  // communicate.
  virtual absl::StatusOr<std::unique_ptr<Pass>> Start(internal::Group group,
                                                      const PassOptions& options,
                                                      std::span<const int32_t> ids) = 0;
};

}  // namespace ringattn::encoder
