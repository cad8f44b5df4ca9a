#include "encoder/checkpoint/weights.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "encoder/checkpoint/fingerprint.h"
#include "encoder/streaming/host_block.h"
#include "kernels/arithmetic.h"
#include "kernels/convert.h"
#include "kernels/encoder/fp8.h"
#include "kernels/random.h"

namespace ringattn::encoder {
namespace {

constexpr int64_t kChunkValues = 1 << 20;  // Bounds the host memory that loading takes.

// Random weights repeat after this many values. It is prime, so that rows differ.
constexpr int64_t kRandomPeriod = 1'000'003;
constexpr float kRandomDeviation = 0.02F;  // As transformers initialises them.

// The tensor that is loaded is scale * stored + offset.
struct Wanted {
  std::string name;
  std::vector<int64_t> shape;
  float scale = 1;
  float offset = 0;
  float random_mean = 0;
  std::string tied;  // As for Tensors::Find.

  int64_t rows() const { return shape.size() > 2 ? shape[0] * shape[1] : shape[0]; }
  int64_t columns() const { return shape.size() > 1 ? shape.back() : 1; }
};

Wanted NormWeight(const std::string& name, int64_t size, float offset) {
  return {.name = name + ".weight", .shape = {size}, .offset = offset, .random_mean = 1 - offset};
}

// Either of two tied tables may be the one that is stored.
std::string TiedHead(const std::optional<LanguageHeadSpec>& head) {
  return head && head->tied ? head->name + ".weight" : "";
}

std::span<const float> RandomValues() {
  static const std::vector<float> values = [] {
    std::vector<float> drawn(kRandomPeriod);
    for (int64_t i = 0; i < kRandomPeriod; ++i) {
      drawn[i] = kRandomDeviation * kernels::NormalAt(/*seed=*/1, i);
    }
    return drawn;
  }();
  return values;
}

class Loader {
 public:
  Loader(kernels::Device& device, DType dtype, Tensors* checkpoint, int width,
         Fp8Matrices fp8 = Fp8Matrices::kNone)
      : device_(device), width_(width), dtype_(dtype), fp8_(fp8), checkpoint_(checkpoint) {}

  // What `load` loads is carved from `block`, which is host memory, and not from the device's. If
  // that has no data, it is only measured.
  absl::Status Into(kernels::LentMemory& block, absl::FunctionRef<absl::Status()> load) {
    block_ = &block;
    absl::Status status = load();
    block_ = nullptr;
    return status;
  }

  absl::StatusOr<kernels::Buffer> Load(const std::optional<TableSpec>& table,
                                       const std::string& tied = "") {
    if (!table) return kernels::Buffer();
    return Stack({{table->name + ".weight", {table->rows, width_}, table->scale, 0, 0, tied}});
  }

  absl::StatusOr<Affine> Load(const std::optional<NormSpec>& norm) {
    Affine loaded;
    if (!norm) return loaded;
    ASSIGN_OR_RETURN(loaded.weight, Stack({NormWeight(norm->name, width_, norm->offset)}));
    if (norm->bias) {
      ASSIGN_OR_RETURN(loaded.bias, Stack({{norm->name + ".bias", {width_}}}));
    }
    return loaded;
  }

  absl::StatusOr<kernels::Buffer> Load(const std::optional<HeadNormSpec>& norm, int head_size) {
    if (!norm) return kernels::Buffer();
    return Stack({NormWeight(norm->query, head_size, norm->offset),
                  NormWeight(norm->key, head_size, norm->offset)});
  }

  absl::StatusOr<ExpertWeights> Load(const std::optional<ExpertsSpec>& spec) {
    ExpertWeights loaded;
    if (!spec) return loaded;
    const std::string experts = spec->name + ".experts.";
    const int64_t inner = spec->inner;
    std::vector<Wanted> up;
    std::vector<Wanted> down;
    if (checkpoint_ != nullptr && checkpoint_->Has(experts + "gate_up_proj")) {
      up.push_back({experts + "gate_up_proj", {spec->count, 2 * inner, width_}});
      down.push_back({experts + "down_proj", {spec->count, width_, inner}});
    } else {
      for (int i = 0; i < spec->count; ++i) {
        const auto name = [&](int projection) {
          return absl::StrCat(experts, i, ".", spec->projections[projection], ".weight");
        };
        up.push_back({name(0), {inner, width_}});
        up.push_back({name(1), {inner, width_}});
        down.push_back({name(2), {width_, inner}});
      }
    }
    ASSIGN_OR_RETURN(loaded.router, Stack({{spec->name + ".gate.weight", {spec->count, width_}}}));
    ASSIGN_OR_RETURN(loaded.up, Stack(up));
    ASSIGN_OR_RETURN(loaded.down, Stack(down));
    return loaded;
  }

  absl::StatusOr<kernels::Buffer> Load(const LanguageHeadSpec& head, const TableSpec& words) {
    const Wanted input = {
        .name = words.name + ".weight", .shape = {words.rows, width_}, .tied = TiedHead(head)};
    const Wanted output = {
        .name = head.name + ".weight", .shape = input.shape, .tied = head.tied ? input.name : ""};
    ASSIGN_OR_RETURN(const TensorView own, Find(output));
    ASSIGN_OR_RETURN(const TensorView other, Find(input));
    // An adapter may change one of two tied tables alone.
    if (head.tied && own.stored == other.stored && own.updates.empty() && other.updates.empty()) {
      return kernels::Buffer();
    }
    return Stack({output});
  }

  // A [rows, columns] table as [columns, rows], in fp32 on the host.
  absl::StatusOr<std::vector<float>> LoadTransposed(const TableSpec& table, int64_t columns) {
    const Wanted wanted = {table.name + ".weight", {table.rows, columns}};
    ASSIGN_OR_RETURN(const TensorView view, Find(wanted));
    std::vector<float> values(table.rows * columns);
    RETURN_IF_ERROR(Read(wanted, view, 0, values));
    std::vector<float> transposed(values.size());
    for (int64_t i = 0; i < std::ssize(values); ++i) {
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
    ASSIGN_OR_RETURN(Affine loaded, LoadMatrix(linear, weights));
    if (linear.bias) {
      ASSIGN_OR_RETURN(loaded.bias, Stack(biases));
    }
    return loaded;
  }

 private:
  bool measuring() const { return block_ != nullptr && block_->data == nullptr; }

  absl::StatusOr<kernels::Buffer> Allocate(int64_t bytes) {
    if (block_ == nullptr || bytes == 0) return device_.Allocate(bytes);
    const int64_t offset = std::exchange(block_->bytes, block_->bytes + RoundUp(bytes, 256));
    // Ranks share a block only if they agree on every byte.
    if (!measuring())
      std::fill(block_->data + offset + bytes, block_->data + block_->bytes, std::byte{});
    return kernels::Buffer(*block_, offset, bytes);
  }

  absl::Status Write(std::byte* to, const void* from, int64_t bytes) {
    if (block_ == nullptr) return device_.Upload(to, from, bytes);
    std::memcpy(to, from, bytes);
    return absl::OkStatus();
  }

  // Empty if the weights are random.
  absl::StatusOr<TensorView> Find(const Wanted& wanted) const {
    return checkpoint_ == nullptr ? TensorView()
                                  : checkpoint_->Find(wanted.name, wanted.shape, wanted.tied);
  }

  // They come before any allocation, so that a wrong size is not taken for a lack of memory.
  absl::StatusOr<std::vector<TensorView>> FindAll(const std::vector<Wanted>& tensors) const {
    std::vector<TensorView> views;
    for (const Wanted& wanted : tensors) {
      ASSIGN_OR_RETURN(views.emplace_back(), Find(wanted));
    }
    return views;
  }

  absl::StatusOr<kernels::Buffer> Stack(const std::vector<Wanted>& tensors) {
    ASSIGN_OR_RETURN(const std::vector<TensorView> views, FindAll(tensors));
    return Stack(tensors, views, nullptr);
  }

  // The tensors end to end, in one buffer. It is FP8 if there are `scales`, which get each row's.
  absl::StatusOr<kernels::Buffer> Stack(const std::vector<Wanted>& tensors,
                                        const std::vector<TensorView>& views,
                                        std::vector<float>* scales) {
    const int64_t size = scales != nullptr ? 1 : SizeOf(dtype_);
    int64_t count = 0;
    for (const Wanted& wanted : tensors) count += wanted.rows() * wanted.columns();
    ASSIGN_OR_RETURN(kernels::Buffer buffer, Allocate(count * size));
    if (measuring()) return buffer;
    std::byte* to = buffer.data();
    for (size_t i = 0; i < tensors.size(); ++i) {
      RETURN_IF_ERROR(Upload(tensors[i], views[i], to, scales));
      to += tensors[i].rows() * tensors[i].columns() * size;
    }
    return buffer;
  }

  absl::StatusOr<Affine> LoadMatrix(const LinearSpec& linear, const std::vector<Wanted>& parts) {
    ASSIGN_OR_RETURN(const std::vector<TensorView> views, FindAll(parts));
    const bool stored_so = std::ranges::none_of(views, [](const TensorView& view) {
      return view.stored != nullptr && view.scales.empty();
    });
    const bool fp8 = (fp8_ == Fp8Matrices::kAll || (fp8_ != Fp8Matrices::kNone && stored_so)) &&
                     MultipliesInFp8(device_.info(), dtype_, linear.inputs, linear.outputs());
    Affine loaded;
    std::vector<float> scales;
    ASSIGN_OR_RETURN(loaded.weight, Stack(parts, views, fp8 ? &scales : nullptr));
    ASSIGN_OR_RETURN(loaded.scales, Allocate(fp8 ? linear.outputs() * sizeof(float) : 0));
    if (!scales.empty()) {
      RETURN_IF_ERROR(Write(loaded.scales.data(), scales.data(), loaded.scales.size()));
    }
    return loaded;
  }

  absl::Status Read(const Wanted& wanted, const TensorView& view, int64_t row,
                    std::span<float> values) {
    if (checkpoint_ != nullptr) {
      RETURN_IF_ERROR(view.Read(row, values));
    } else {
      const std::span<const float> random = RandomValues();
      for (float& value : values) {
        value = wanted.random_mean + random[drawn_];
        if (++drawn_ == kRandomPeriod) drawn_ = 0;
      }
    }
    if (wanted.scale != 1 || wanted.offset != 0) {
      for (float& value : values) value = wanted.scale * value + wanted.offset;
    }
    return absl::OkStatus();
  }

  // Billions of random weights are slow to convert, so one period is converted, and then repeated.
  absl::Status Repeat(const Wanted& wanted, std::byte* to, std::vector<float>* scales) {
    const std::span<const float> random = RandomValues();
    const int64_t size = scales != nullptr ? 1 : SizeOf(dtype_);
    std::vector<uint8_t>& period = periods_[scales != nullptr];
    static const float scale = kernels::Fp8Scale(kernels::LargestMagnitude(random));
    if (period.empty()) {
      period.resize(kRandomPeriod * size);
      if (scales != nullptr) kernels::ToFp8(random, scale, period.data());
      if (scales == nullptr)
        kernels::FromFloat(dtype_, random.data(), period.data(), kRandomPeriod);
    }
    if (scales != nullptr) scales->resize(scales->size() + wanted.rows(), scale);
    for (int64_t left = wanted.rows() * wanted.columns(); left > 0;) {
      const int64_t count = std::min(left, kRandomPeriod - drawn_);
      RETURN_IF_ERROR(Write(to, &period[drawn_ * size], count * size));
      to += count * size;
      left -= count;
      drawn_ = (drawn_ + count) % kRandomPeriod;
    }
    return absl::OkStatus();
  }

  absl::Status Upload(const Wanted& wanted, const TensorView& view, std::byte* to,
                      std::vector<float>* scales) {
    if (checkpoint_ == nullptr && wanted.shape.size() > 1 && wanted.scale == 1) {
      return Repeat(wanted, to, scales);
    }
    const int64_t columns = wanted.columns();
    const int64_t chunk_rows = std::max<int64_t>(kChunkValues / columns, 1);
    const int64_t size = scales != nullptr ? 1 : SizeOf(dtype_);
    for (int64_t row = 0; row < wanted.rows(); row += chunk_rows) {
      const int64_t count = std::min(chunk_rows, wanted.rows() - row) * columns;
      values_.resize(count);
      converted_.resize(count * size);
      RETURN_IF_ERROR(Read(wanted, view, row, values_));
      if (scales == nullptr) kernels::FromFloat(dtype_, values_.data(), converted_.data(), count);
      for (int64_t at = 0; scales != nullptr && at < count; at += columns) {
        const auto values = std::span(values_).subspan(at, columns);
        scales->push_back(view.Fp8ScaleOf(row + at / columns, values));
        kernels::ToFp8(values, scales->back(), &converted_[at]);
      }
      RETURN_IF_ERROR(Write(to + row * columns * size, converted_.data(), count * size));
    }
    return absl::OkStatus();
  }

  kernels::Device& device_;
  const int64_t width_;
  const DType dtype_;
  const Fp8Matrices fp8_;
  Tensors* const checkpoint_;
  kernels::LentMemory* block_ = nullptr;
  int64_t drawn_ = 0;
  std::array<std::vector<uint8_t>, 2> periods_;  // Of random values, in `dtype_` and in FP8.
  std::vector<float> values_;
  std::vector<uint8_t> converted_;
};

// Loads the parts that WeightSizes tells apart. Their order is part of the fingerprint.
class Parts {
 public:
  Parts(kernels::Device& device, const WeightSource& source)
      : source_(source),
        architecture_(source.architecture),
        loader_(device, source.dtype, source.checkpoint, architecture_.width, source.fp8) {
    weights_.layers.resize(architecture_.layers.size());
  }

  Loader& loader() { return loader_; }
  Weights& weights() { return weights_; }

  absl::Status Words() {
    ASSIGN_OR_RETURN(weights_.words,
                     loader_.Load(architecture_.words, TiedHead(architecture_.language_head)));
    return absl::OkStatus();
  }

  absl::Status Rest() {
    ASSIGN_OR_RETURN(weights_.positions, loader_.Load(architecture_.positions));
    ASSIGN_OR_RETURN(weights_.token_types, loader_.Load(architecture_.token_types));
    ASSIGN_OR_RETURN(weights_.embedding_norm, loader_.Load(architecture_.embedding_norm));
    if (architecture_.relative_bias) {
      ASSIGN_OR_RETURN(weights_.relative_bias,
                       loader_.LoadTransposed(*architecture_.relative_bias, attention().heads));
    }
    return Qkv(0);
  }

  absl::Status Layer(int index) {
    const LayerSpec& spec = architecture_.layers[index];
    LayerWeights& layer = weights_.layers[index];
    ASSIGN_OR_RETURN(layer.attention_out, loader_.Load(spec.attention_out));
    ASSIGN_OR_RETURN(layer.attention_out_norm, loader_.Load(spec.attention_out_norm));
    ASSIGN_OR_RETURN(layer.attention_norm, loader_.Load(spec.attention_norm));
    ASSIGN_OR_RETURN(layer.up, loader_.Load(spec.up));
    ASSIGN_OR_RETURN(layer.down, loader_.Load(spec.down));
    ASSIGN_OR_RETURN(layer.down_norm, loader_.Load(spec.down_norm));
    ASSIGN_OR_RETURN(layer.feed_forward_norm, loader_.Load(spec.feed_forward_norm));
    ASSIGN_OR_RETURN(layer.experts, loader_.Load(spec.experts));
    return index + 1 < std::ssize(weights_.layers) ? Qkv(index + 1) : absl::OkStatus();
  }

  absl::Status OutputTable() {
    if (!source_.language_head) return absl::OkStatus();
    ASSIGN_OR_RETURN(weights_.output_table,
                     loader_.Load(*architecture_.language_head, architecture_.words));
    return absl::OkStatus();
  }

 private:
  const AttentionSpec& attention() const { return architecture_.kinds.front().attention; }

  absl::Status Qkv(int index) {
    const LayerSpec& spec = architecture_.layers[index];
    LayerWeights& layer = weights_.layers[index];
    ASSIGN_OR_RETURN(layer.qkv, loader_.Load(spec.qkv));
    ASSIGN_OR_RETURN(layer.head_norm, loader_.Load(spec.head_norm, attention().head_size));
    return absl::OkStatus();
  }

  const WeightSource& source_;
  const Architecture& architecture_;
  Loader loader_;
  Weights weights_;
};

}  // namespace

absl::StatusOr<WeightSurvey> SurveyWeights(kernels::Device& device, const WeightSource& source) {
  const Fingerprint unused;  // Loading reads the same scales and adapters again.
  Parts parts(device, source);
  kernels::LentMemory block;
  const auto measure = [&](absl::FunctionRef<absl::Status()> load) -> absl::StatusOr<int64_t> {
    RETURN_IF_ERROR(parts.loader().Into(block, load));
    return std::exchange(block.bytes, 0);
  };
  WeightSurvey survey;
  WeightSizes& sizes = survey.sizes;
  ASSIGN_OR_RETURN(sizes.words, measure([&] { return parts.Words(); }));
  ASSIGN_OR_RETURN(sizes.rest, measure([&] { return parts.Rest(); }));
  for (int i = 0; i < std::ssize(source.architecture.layers); ++i) {
    ASSIGN_OR_RETURN(sizes.layers.emplace_back(), measure([&] { return parts.Layer(i); }));
    const LayerWeights& layer = parts.weights().layers[i];
    survey.fp8 |=
        layer.qkv.fp8() || layer.attention_out.fp8() || layer.up.fp8() || layer.down.fp8();
  }
  ASSIGN_OR_RETURN(sizes.output_table, measure([&] { return parts.OutputTable(); }));
  return survey;
}

absl::StatusOr<Weights> LoadWeights(kernels::Device& device, const WeightSource& source,
                                    const WeightSizes& sizes, const WeightSplit& split) {
  Parts parts(device, source);
  Weights& weights = parts.weights();
  const auto layers = static_cast<int>(sizes.layers.size());
  std::vector<std::byte> staging;
  if (split.streams) {
    ASSIGN_OR_RETURN(weights.stream, WeightStream::Create(device, layers, split.buffer_bytes));
    staging.resize(std::max({sizes.words, sizes.output_table, split.buffer_bytes}));
  }
  const auto to_host = [&](kernels::LentMemory& block, kernels::Buffer& kept,
                           absl::FunctionRef<absl::Status()> load) -> absl::Status {
    block = {staging.data()};
    RETURN_IF_ERROR(parts.loader().Into(block, load));
    ASSIGN_OR_RETURN(kept, KeepOnHost(device, std::span(staging).first(block.bytes)));
    return absl::OkStatus();
  };
  kernels::LentMemory table;
  const auto load_table = [&](kernels::Buffer& kept, absl::FunctionRef<absl::Status()> load) {
    return split.streams ? to_host(table, kept, load) : load();
  };

  RETURN_IF_ERROR(load_table(weights.words, [&] { return parts.Words(); }));
  RETURN_IF_ERROR(parts.Rest());
  for (int i = 0; i < layers; ++i) {
    const auto load = [&] { return parts.Layer(i); };
    WeightStream::Layer* streamed = split.streamed[i] ? &weights.stream->layer(i) : nullptr;
    RETURN_IF_ERROR(streamed != nullptr ? to_host(streamed->memory, streamed->host, load) : load());
  }
  RETURN_IF_ERROR(load_table(weights.output_table, [&] { return parts.OutputTable(); }));
  return std::move(weights);
}

absl::StatusOr<Affine> LoadLinear(kernels::Device& device, const LinearSpec& linear,
                                  Tensors* checkpoint) {
  return Loader(device, DType::kF32, checkpoint, linear.inputs).Load(linear);
}

absl::StatusOr<Affine> LoadNorm(kernels::Device& device, const NormSpec& norm, int width,
                                Tensors* checkpoint) {
  return Loader(device, DType::kF32, checkpoint, width).Load(norm);
}

absl::StatusOr<Affine> LoadAnswer(kernels::Device& device, const AnswerSpec& answer, int width,
                                  Tensors& checkpoint) {
  const std::string tied = answer.tied.empty() ? "" : answer.tied + ".weight";
  ASSIGN_OR_RETURN(const TensorView table, checkpoint.Find(answer.table.name + ".weight",
                                                           {answer.table.rows, width}, tied));
  std::vector<float> yes(width);
  std::vector<float> no(width);
  RETURN_IF_ERROR(table.Read(answer.yes, yes));
  if (answer.no) RETURN_IF_ERROR(table.Read(*answer.no, no));
  for (int i = 0; i < width; ++i) yes[i] -= no[i];
  Affine loaded;
  ASSIGN_OR_RETURN(loaded.weight, device.AllocateFrom<float>(yes));
  return loaded;
}

kernels::LinearArgs Product(const LinearSpec& spec, const Affine& weights, int64_t rows,
                            const void* in, void* out) {
  return {.rows = rows,
          .inputs = spec.inputs,
          .outputs = spec.outputs(),
          .in = in,
          .weight = weights.weight.data(),
          .bias = weights.bias.data(),
          .out = out,
          .weight_scales = weights.scales.data<float>()};
}

kernels::NormArgs Normalization(const NormSpec& spec, const Affine& weights, int64_t rows,
                                int width, const void* in, void* out) {
  return {.rows = rows,
          .width = width,
          .kind = spec.kind,
          .epsilon = spec.epsilon,
          .in = in,
          .weight = weights.weight.data(),
          .bias = weights.bias.data(),
          .out = out};
}

}  // namespace ringattn::encoder
