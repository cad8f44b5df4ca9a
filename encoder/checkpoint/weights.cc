#include "encoder/checkpoint/weights.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "kernels/convert.h"
#include "kernels/encoder/fp8.h"
#include "kernels/random.h"

namespace ringattn::encoder {
namespace {

constexpr int64_t kChunkValues = 1 << 20;  // Bounds the host memory that loading takes.

// Random weights repeat after this many values. It is prime, so that rows differ.
constexpr int64_t kRandomPeriod = 1'000'003;
constexpr float kRandomDeviation = 0.02F;  // As transformers initialises them.
// A random matrix of this size is slow to draw, so later layers get copies of the first one's.
constexpr int64_t kCopiedValues = 1 << 24;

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

// A row that was stored with one scale keeps its very values, and one with several the largest's.
float Fp8ScaleOf(const TensorView& view, int64_t row, std::span<const float> values) {
  if (view.scales.empty() || !view.updates.empty()) {
    return kernels::Fp8Scale(kernels::LargestMagnitude(values));
  }
  return std::max(kernels::LargestMagnitude(view.ScalesOf(row)), kernels::Fp8Scale(0));
}

class Loader {
 public:
  Loader(kernels::Device& device, DType dtype, Tensors* checkpoint, int width,
         Fp8Matrices fp8 = Fp8Matrices::kNone)
      : device_(device), width_(width), dtype_(dtype), fp8_(fp8), checkpoint_(checkpoint) {
    if (checkpoint != nullptr) return;
    for (int64_t i = 0; i < kRandomPeriod; ++i) {
      random_.push_back(kRandomDeviation * kernels::NormalAt(/*seed=*/1, i));
    }
  }

  absl::StatusOr<kernels::Buffer> Load(const std::optional<TableSpec>& table) {
    if (!table) return kernels::Buffer();
    return Stack({{table->name + ".weight", {table->rows, width_}, table->scale}});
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
    const Wanted input = {words.name + ".weight", {words.rows, width_}};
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
  struct DrawnMatrix {
    std::span<const std::byte> weight;  // On the device.
    std::vector<float> scales;
  };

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
    ASSIGN_OR_RETURN(kernels::Buffer buffer, device_.Allocate(count * size));
    std::byte* to = buffer.data();
    for (size_t i = 0; i < tensors.size(); ++i) {
      RETURN_IF_ERROR(Upload(tensors[i], views[i], to, scales));
      to += tensors[i].rows() * tensors[i].columns() * size;
    }
    return buffer;
  }

  absl::StatusOr<Affine> LoadMatrix(const LinearSpec& linear, const std::vector<Wanted>& parts) {
    const std::pair sizes(linear.outputs(), linear.inputs);
    if (const auto first = drawn_matrices_.find(sizes); first != drawn_matrices_.end()) {
      return CopyOf(first->second);
    }
    ASSIGN_OR_RETURN(const std::vector<TensorView> views, FindAll(parts));
    const bool stored_so = std::ranges::none_of(views, [](const TensorView& view) {
      return view.stored != nullptr && view.scales.empty();
    });
    const bool fp8 = (fp8_ == Fp8Matrices::kAll || (fp8_ != Fp8Matrices::kNone && stored_so)) &&
                     MultipliesInFp8(device_.info(), dtype_, linear.inputs, linear.outputs());
    Affine loaded;
    std::vector<float> scales;
    ASSIGN_OR_RETURN(loaded.weight, Stack(parts, views, fp8 ? &scales : nullptr));
    ASSIGN_OR_RETURN(loaded.scales, device_.AllocateFrom<float>(scales));
    if (checkpoint_ == nullptr && int64_t{sizes.first} * sizes.second >= kCopiedValues) {
      drawn_matrices_[sizes] = {{loaded.weight.data(), static_cast<size_t>(loaded.weight.size())},
                                std::move(scales)};
    }
    return loaded;
  }

  absl::StatusOr<Affine> CopyOf(const DrawnMatrix& matrix) {
    Affine copy;
    ASSIGN_OR_RETURN(copy.weight, device_.Allocate(std::ssize(matrix.weight)));
    RETURN_IF_ERROR(device_.Copy(copy.weight.data(), matrix.weight.data(), copy.weight.size()));
    ASSIGN_OR_RETURN(copy.scales, device_.AllocateFrom<float>(matrix.scales));
    return copy;
  }

  absl::Status Read(const Wanted& wanted, const TensorView& view, int64_t row,
                    std::span<float> values) {
    if (checkpoint_ != nullptr) {
      RETURN_IF_ERROR(view.Read(row, values));
    } else {
      for (float& value : values) {
        value = wanted.random_mean + random_[drawn_];
        if (++drawn_ == kRandomPeriod) drawn_ = 0;
      }
    }
    if (wanted.scale != 1 || wanted.offset != 0) {
      for (float& value : values) value = wanted.scale * value + wanted.offset;
    }
    return absl::OkStatus();
  }

  absl::Status Upload(const Wanted& wanted, const TensorView& view, std::byte* to,
                      std::vector<float>* scales) {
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
        scales->push_back(Fp8ScaleOf(view, row + at / columns, values));
        kernels::ToFp8(values, scales->back(), &converted_[at]);
      }
      RETURN_IF_ERROR(device_.Upload(to + row * columns * size, converted_.data(), count * size));
    }
    return absl::OkStatus();
  }

  kernels::Device& device_;
  const int64_t width_;
  const DType dtype_;
  const Fp8Matrices fp8_;
  Tensors* const checkpoint_;
  std::vector<float> random_;
  int64_t drawn_ = 0;
  std::map<std::pair<int, int>, DrawnMatrix> drawn_matrices_;  // By their sizes.
  std::vector<float> values_;
  std::vector<uint8_t> converted_;
};

}  // namespace

absl::StatusOr<Weights> LoadWeights(kernels::Device& device, const Architecture& architecture,
                                    DType dtype, Fp8Matrices fp8, Tensors* checkpoint) {
  Loader loader(device, dtype, checkpoint, architecture.width, fp8);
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
    ASSIGN_OR_RETURN(layer.attention_out_norm, loader.Load(spec.attention_out_norm));
    ASSIGN_OR_RETURN(layer.attention_norm, loader.Load(spec.attention_norm));
    ASSIGN_OR_RETURN(layer.up, loader.Load(spec.up));
    ASSIGN_OR_RETURN(layer.down, loader.Load(spec.down));
    ASSIGN_OR_RETURN(layer.down_norm, loader.Load(spec.down_norm));
    ASSIGN_OR_RETURN(layer.feed_forward_norm, loader.Load(spec.feed_forward_norm));
    ASSIGN_OR_RETURN(layer.experts, loader.Load(spec.experts));
  }
  return weights;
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

absl::StatusOr<kernels::Buffer> LoadOutputTable(kernels::Device& device,
                                                const Architecture& architecture, DType dtype,
                                                Tensors* checkpoint) {
  return Loader(device, dtype, checkpoint, architecture.width)
      .Load(*architecture.language_head, architecture.words);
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
