#include "encoder/checkpoint/weights.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/status_macros.h"
#include "kernels/convert.h"
#include "kernels/random.h"

namespace ringattn::encoder {
namespace {

constexpr int64_t kChunkValues = 1 << 20;  // Bounds the host memory that loading takes.

// Random weights repeat after this many values. It is prime, so that rows differ.
constexpr int64_t kRandomPeriod = 1'000'003;
constexpr float kRandomDeviation = 0.02F;  // As transformers initialises them.

struct Wanted {
  std::string name;
  std::vector<int64_t> shape;
  float random_mean = 0;

  int64_t count() const {
    return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
  }
};

// What stands before `name` in the checkpoint, as "bert." does in that of a model with a head.
std::string FindPrefix(const TensorIndex& checkpoint, const std::string& name) {
  if (checkpoint.contains(name)) return "";
  for (const auto& [stored, tensor] : checkpoint) {
    if (stored.ends_with("." + name)) return stored.substr(0, stored.size() - name.size());
  }
  return "";
}

class Loader {
 public:
  // The name of `sample` in the checkpoint shows the prefix of all.
  Loader(kernels::Device& device, DType dtype, const TensorIndex* checkpoint,
         const LinearSpec& sample)
      : device_(device), width_(sample.inputs), dtype_(dtype), checkpoint_(checkpoint) {
    if (checkpoint != nullptr) {
      prefix_ = FindPrefix(*checkpoint, sample.parts.front().name + ".weight");
      return;
    }
    for (int64_t i = 0; i < kRandomPeriod; ++i) {
      random_.push_back(kRandomDeviation * kernels::NormalAt(/*seed=*/1, i));
    }
  }

  absl::StatusOr<kernels::Buffer> Load(const std::optional<TableSpec>& table) {
    if (!table) return kernels::Buffer();
    const bool aliased =
        checkpoint_ != nullptr && checkpoint_->contains(prefix_ + table->alias + ".weight");
    return Stack({{(aliased ? table->alias : table->name) + ".weight", {table->rows, width_}}});
  }

  absl::StatusOr<Affine> Load(const NormSpec& norm) {
    Affine loaded;
    ASSIGN_OR_RETURN(loaded.weight, Stack({{norm.name + ".weight", {width_}, /*random_mean=*/1}}));
    if (norm.bias) {
      ASSIGN_OR_RETURN(loaded.bias, Stack({{norm.name + ".bias", {width_}}}));
    }
    return loaded;
  }

  absl::StatusOr<kernels::Buffer> Load(const std::optional<HeadNormSpec>& norm, int head_size) {
    if (!norm) return kernels::Buffer();
    return Stack({{norm->query + ".weight", {head_size}, /*random_mean=*/1},
                  {norm->key + ".weight", {head_size}, /*random_mean=*/1}});
  }

  // A [rows, columns] table as [columns, rows], in fp32 on the host.
  absl::StatusOr<std::vector<float>> LoadTransposed(const TableSpec& table, int64_t columns) {
    const Wanted wanted = {table.name + ".weight", {table.rows, columns}};
    std::vector<float> values(wanted.count());
    RETURN_IF_ERROR(Read(wanted, 0, values));
    std::vector<float> transposed(values.size());
    for (int64_t i = 0; i < wanted.count(); ++i) {
      transposed[i % columns * table.rows + i / columns] = values[i];
    }
    return transposed;
  }

  absl::StatusOr<Affine> Load(const LinearSpec& linear) {
    std::vector<Wanted> weights;
    std::vector<Wanted> biases;
    for (const LinearSpec::Part& part : linear.parts) {
      weights.push_back({part.name + ".weight", {part.outputs, linear.inputs}});
      biases.push_back({part.name + ".bias", {part.outputs}});
    }
    Affine loaded;
    ASSIGN_OR_RETURN(loaded.weight, Stack(weights));
    if (linear.bias) {
      ASSIGN_OR_RETURN(loaded.bias, Stack(biases));
    }
    return loaded;
  }

 private:
  // Null if the weights are random.
  absl::StatusOr<const StoredTensor*> Find(const Wanted& wanted) const {
    if (checkpoint_ == nullptr) return nullptr;
    const std::string name = prefix_ + wanted.name;
    auto found = checkpoint_->find(name);
    if (found == checkpoint_->end()) {  // Checkpoints that came from TensorFlow keep its names.
      found = checkpoint_->find(absl::StrReplaceAll(
          name, {{"LayerNorm.weight", "LayerNorm.gamma"}, {"LayerNorm.bias", "LayerNorm.beta"}}));
    }
    if (found == checkpoint_->end()) {
      return absl::InvalidArgumentError(absl::StrCat("the checkpoint's safetensors have no ", name,
                                                     ", which config.json calls for"));
    }
    const StoredTensor& stored = found->second;
    if (stored.shape != wanted.shape) {
      return absl::InvalidArgumentError(
          absl::StrCat(stored.file.string(), ": ", stored.name, " has shape [",
                       absl::StrJoin(stored.shape, ", "), "], but config.json calls for [",
                       absl::StrJoin(wanted.shape, ", "), "]"));
    }
    return &stored;
  }

  // The tensors end to end, in one buffer.
  absl::StatusOr<kernels::Buffer> Stack(const std::vector<Wanted>& tensors) {
    int64_t count = 0;
    for (const Wanted& wanted : tensors) {
      RETURN_IF_ERROR(Find(wanted).status());  // A wrong size is then not taken for lack of memory.
      count += wanted.count();
    }
    ASSIGN_OR_RETURN(kernels::Buffer buffer, device_.Allocate(count * SizeOf(dtype_)));
    std::byte* to = buffer.data();
    for (const Wanted& wanted : tensors) {
      RETURN_IF_ERROR(Upload(wanted, to));
      to += wanted.count() * SizeOf(dtype_);
    }
    return buffer;
  }

  absl::Status Read(const Wanted& wanted, int64_t first, std::span<float> values) {
    ASSIGN_OR_RETURN(const StoredTensor* stored, Find(wanted));
    if (stored != nullptr) return ReadTensor(*stored, first, values);
    for (float& value : values) {
      value = wanted.random_mean + random_[drawn_];
      if (++drawn_ == kRandomPeriod) drawn_ = 0;
    }
    return absl::OkStatus();
  }

  absl::Status Upload(const Wanted& wanted, std::byte* to) {
    const int64_t size = SizeOf(dtype_);
    for (int64_t first = 0; first < wanted.count(); first += kChunkValues) {
      const int64_t count = std::min(kChunkValues, wanted.count() - first);
      const std::span<float> values = std::span(values_).first(count);
      RETURN_IF_ERROR(Read(wanted, first, values));
      kernels::FromFloat(dtype_, values.data(), converted_.data(), count);
      RETURN_IF_ERROR(device_.Upload(to + first * size, converted_.data(), count * size));
    }
    return absl::OkStatus();
  }

  kernels::Device& device_;
  const int64_t width_;
  const DType dtype_;
  const TensorIndex* const checkpoint_;
  std::string prefix_;
  std::vector<float> random_;
  int64_t drawn_ = 0;
  std::vector<float> values_ = std::vector<float>(kChunkValues);
  std::vector<std::byte> converted_ = std::vector<std::byte>(kChunkValues * sizeof(float));
};

}  // namespace

absl::StatusOr<Weights> LoadWeights(kernels::Device& device, const Architecture& architecture,
                                    DType dtype, const TensorIndex* checkpoint) {
  Loader loader(device, dtype, checkpoint, architecture.layers.front().qkv);
  const AttentionSpec& attention = architecture.kinds.front().attention;
  Weights weights;
  ASSIGN_OR_RETURN(weights.words, loader.Load(architecture.words));
  ASSIGN_OR_RETURN(weights.positions, loader.Load(architecture.positions));
  ASSIGN_OR_RETURN(weights.token_types, loader.Load(architecture.token_types));
  ASSIGN_OR_RETURN(weights.embedding_norm, loader.Load(architecture.embedding_norm));
  if (architecture.relative_bias) {
    ASSIGN_OR_RETURN(weights.relative_bias,
                     loader.LoadTransposed(*architecture.relative_bias, attention.heads));
  }
  for (const LayerSpec& spec : architecture.layers) {
    LayerWeights& layer = weights.layers.emplace_back();
    ASSIGN_OR_RETURN(layer.qkv, loader.Load(spec.qkv));
    ASSIGN_OR_RETURN(layer.head_norm, loader.Load(spec.head_norm, attention.head_size));
    ASSIGN_OR_RETURN(layer.attention_out, loader.Load(spec.attention_out));
    ASSIGN_OR_RETURN(layer.attention_norm, loader.Load(spec.attention_norm));
    ASSIGN_OR_RETURN(layer.up, loader.Load(spec.up));
    ASSIGN_OR_RETURN(layer.down, loader.Load(spec.down));
    ASSIGN_OR_RETURN(layer.feed_forward_norm, loader.Load(spec.feed_forward_norm));
  }
  return weights;
}

absl::StatusOr<Affine> LoadLinear(kernels::Device& device, const LinearSpec& linear, DType dtype,
                                  const TensorIndex& checkpoint) {
  return Loader(device, dtype, &checkpoint, linear).Load(linear);
}

kernels::LinearArgs Product(const LinearSpec& spec, const Affine& weights, int64_t rows,
                            const void* in, void* out) {
  return {.rows = rows,
          .inputs = spec.inputs,
          .outputs = spec.outputs(),
          .in = in,
          .weight = weights.weight.data(),
          .bias = weights.bias.data(),
          .out = out};
}

}  // namespace ringattn::encoder
