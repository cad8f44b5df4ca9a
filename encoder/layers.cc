#include "encoder/layers.h"

#include <algorithm>

#include "base/status_macros.h"
#include "encoder/positions.h"
#include "encoder/prefix.h"
#include "kernels/arithmetic.h"
#include "ringattn/pacer.h"

namespace ringattn::encoder {
namespace {

// A multiple of 128 keeps every chunk aligned as EncoderOps needs.
constexpr int64_t ChunkRows(DeviceKind device) { return device == DeviceKind::kCpu ? 2048 : 32768; }

int64_t AngleBytesPerRow(const AttentionKind& kind) {
  return kind.rotary ? kind.attention.head_size * sizeof(float) : 0;
}

}  // namespace

absl::Status Layers::Embed(std::span<const int32_t> ids) {
  RETURN_IF_ERROR(UploadTokens(ids));
  for (size_t i = 0; i < kinds_.size(); ++i) {
    if (const auto& rotary = architecture_.kinds[i].rotary) {
      RETURN_IF_ERROR(FillAngles(*rotary, kinds_[i].angles.data<float>()));
    }
  }
  if (weights_.stream != nullptr) RETURN_IF_ERROR(weights_.stream->PrefetchLayer(0, depth()));
  RETURN_IF_ERROR(
      ops_.Embed({.rows = rows_,
                  .width = architecture_.width,
                  .ids = At<int32_t>(kIds),
                  .position_ids = At<int32_t>(kPositions),
                  .type_ids = options_.token_types.empty() ? nullptr : At<int32_t>(kTypes),
                  .words = weights_.words.data(),
                  .positions = weights_.positions.data(),
                  .types = weights_.token_types.data(),
                  .out = At(kStream)}));
  return ForEachChunk([&](const Chunk& chunk) {
    ASSIGN_OR_RETURN(const Input x,
                     NormStream(architecture_.embedding_norm, weights_.embedding_norm, chunk,
                                nullptr, weights_.layers.front().qkv.fp8()));
    return ProjectQkv(0, chunk, x);
  });
}

absl::Status Layers::Run(int layer) {
  const bool last = layer + 1 == depth();
  if (options_.fills != nullptr) {
    const AttentionTensors tensors = TensorsOf(layer);
    RETURN_IF_ERROR(options_.fills->Keep(layer, tensors.k, tensors.v));
    if (last) return absl::OkStatus();
  }
  RETURN_IF_ERROR(Attend(layer));
  return ForEachChunk([&](const Chunk& chunk) {
    if (weights_.stream != nullptr) RETURN_IF_ERROR(weights_.stream->UseLayer(layer, depth()));
    ASSIGN_OR_RETURN(const Input x, FeedForward(layer, chunk));
    return last ? absl::OkStatus() : ProjectQkv(layer + 1, chunk, x);
  });
}

int Layers::depth() const {
  return options_.layers.empty() ? static_cast<int>(architecture_.layers.size())
                                 : std::ranges::max(options_.layers);
}

absl::Status Layers::ForEachChunk(absl::FunctionRef<absl::Status(const Chunk&)> run) {
  for (const Chunk& chunk : chunks_) {
    if (group_.pacer != nullptr) {
      ASSIGN_OR_RETURN(const bool wanted,
                       group_.pacer->Admit(flops_per_row_ * chunk.rows, /*on_side_queue=*/false));
      if (!wanted) break;
    }
    RETURN_IF_ERROR(run(chunk));
  }
  return absl::OkStatus();
}

absl::Status Layers::ProjectQkv(int layer, const Chunk& chunk, Input in) {
  const LayerSpec& spec = architecture_.layers[layer];
  const LayerWeights& weights = weights_.layers[layer];
  kernels::LinearArgs args =
      Product(spec.qkv, weights.qkv, chunk.rows, nullptr, At(kQkv, chunk.row));
  if (const auto& [attention, rotary] = architecture_.kinds[spec.kind]; rotary) {
    args.rotate = {
        .heads = attention.heads,
        .kv_heads = attention.kv_heads,
        .head_size = attention.head_size,
        .angles = kinds_[spec.kind].angles.data<float>() + chunk.row * attention.head_size,
        .norm_weights = weights.head_norm.data(),
        .epsilon = spec.head_norm ? spec.head_norm->epsilon : 0};
  }
  return Multiply(args, in);
}

AttentionTensors Layers::TensorsOf(int layer) const {
  const LayerSpec& spec = architecture_.layers[layer];
  const AttentionSpec& attention = architecture_.kinds[spec.kind].attention;
  const auto from_head = [&](int64_t head) {
    const int64_t offset = rows_ == 0 ? 0 : head * attention.head_size * SizeOf(dtype_);
    return ConstRows{At(kQkv) + offset, spec.qkv.outputs()};
  };
  return {.q = from_head(0),
          .k = from_head(attention.heads),
          .v = from_head(attention.heads + attention.kv_heads),
          .out = {At(kAttended)}};
}

// The only step of a layer that communicates. A rank with no tokens takes part too.
absl::Status Layers::Attend(int layer) {
  const Kind& kind = kinds_[architecture_.layers[layer].kind];
  return kind.follower ? kind.follower->Run(TensorsOf(layer), options_.follows->Read(layer))
                       : kind.executor->Run(TensorsOf(layer));
}

KernelKind Layers::kernel() const {
  const Kind& kind = kinds_.front();
  return kind.follower ? kind.follower->kernel() : kind.executor->kernel();
}

// All of a layer that follows attention. Gives the next layer's input.
absl::StatusOr<Layers::Input> Layers::FeedForward(int layer, const Chunk& chunk) {
  const LayerSpec& spec = architecture_.layers[layer];
  const LayerWeights& weights = weights_.layers[layer];
  ASSIGN_OR_RETURN(const void* branch,
                   AddToStream(spec.attention_out, weights.attention_out, spec.attention_out_norm,
                               weights.attention_out_norm, chunk, {At(kAttended, chunk.row)}));
  ASSIGN_OR_RETURN(const Input x, NormStream(spec.attention_norm, weights.attention_norm, chunk,
                                             branch, weights.up.fp8()));
  if (spec.experts) {  // Their norm has left `x` in the branch.
    RETURN_IF_ERROR(mixture_->Run(spec, weights.experts, chunk.rows, At(kBranch)));
    branch = At(kBranch);
  } else {
    ASSIGN_OR_RETURN(const Input inner, Expand(layer, chunk, x));
    ASSIGN_OR_RETURN(branch, AddToStream(spec.down, weights.down, spec.down_norm, weights.down_norm,
                                         chunk, inner));
  }
  const bool next_in_fp8 = layer + 1 < depth() && weights_.layers[layer + 1].qkv.fp8();
  return NormStream(spec.feed_forward_norm, weights.feed_forward_norm, chunk, branch, next_in_fp8);
}

// The product `up`, and its activation.
absl::StatusOr<Layers::Input> Layers::Expand(int layer, const Chunk& chunk, Input in) {
  const LayerSpec& spec = architecture_.layers[layer];
  const LayerWeights& weights = weights_.layers[layer];
  kernels::LinearArgs args =
      Product(spec.up, weights.up, chunk.rows, nullptr, At(spec.gated ? kGated : kInner));
  args.activation = spec.activation;
  if (spec.gated) args.before_gate = At(kInner);
  if (weights.up.fp8() && weights.down.fp8()) args.out_scales = At<float>(kBlockScales);
  RETURN_IF_ERROR(Multiply(args, in));
  return Input{args.out, args.out_scales, /*blocks=*/args.out_scales != nullptr};
}

// Rows that are not FP8 yet, such as attention's, are quantised first if the weights are.
absl::Status Layers::Multiply(kernels::LinearArgs args, Input in) {
  if (args.fp8() && in.scales == nullptr) {
    const kernels::Fp8Rows rows = {At(kFp8), At<float>(kRowScales)};
    RETURN_IF_ERROR(ops_.Quantize({args.rows, args.inputs, in.values, rows}));
    in = {rows.values, rows.scales};
  }
  args.in = in.values;
  args.in_scales = in.scales;
  args.in_blocks = in.blocks;
  return ops_.Linear(args);
}

// Adds a product to the stream. One with a norm is left in kBranch, for NormStream to add.
absl::StatusOr<const void*> Layers::AddToStream(const LinearSpec& spec, const Affine& weights,
                                                const std::optional<NormSpec>& norm,
                                                const Affine& norm_weights, const Chunk& chunk,
                                                Input in) {
  std::byte* branch = At(kBranch);
  kernels::LinearArgs args =
      Product(spec, weights, chunk.rows, nullptr, norm ? branch : At(kStream, chunk.row));
  args.accumulate = !norm;
  RETURN_IF_ERROR(Multiply(args, in));
  if (!norm) return nullptr;
  RETURN_IF_ERROR(ops_.Norm(
      Normalization(*norm, norm_weights, chunk.rows, architecture_.width, branch, branch)));
  return branch;
}

// Adds `branch`, which may be null, to the stream. Gives the normalised sum.
absl::StatusOr<Layers::Input> Layers::NormStream(const NormSpec& spec, const Affine& weights,
                                                 const Chunk& chunk, const void* branch,
                                                 bool in_fp8) {
  std::byte* stream = At(kStream, chunk.row);
  std::byte* out = spec.replaces_stream ? stream : in_fp8 ? nullptr : At(kBranch);
  kernels::NormArgs args =
      Normalization(spec, weights, chunk.rows, architecture_.width, stream, out);
  args.residual = branch;
  args.sum = spec.replaces_stream ? nullptr : stream;
  if (in_fp8) args.quantized = {At(kFp8), At<float>(kRowScales)};
  RETURN_IF_ERROR(ops_.Norm(args));
  return in_fp8 ? Input{args.quantized.values, args.quantized.scales} : Input{out};
}

absl::Status Layers::UploadTokens(std::span<const int32_t> ids) {
  ASSIGN_OR_RETURN(const std::vector<int32_t> positions,
                   PositionsOf(device_, group_, options_, shard_, ids, architecture_.padding_id));
  // The three lie side by side, and one upload takes less time than three.
  const auto index_of = [this](Tensor tensor) { return offsets_[tensor] / sizeof(int32_t); };
  std::vector<int32_t> all(index_of(kTypes) + options_.token_types.size());
  std::ranges::copy(ids, all.data() + index_of(kIds));
  std::ranges::copy(positions, all.data() + index_of(kPositions));
  std::ranges::copy(options_.token_types, all.data() + index_of(kTypes));
  return device_.Upload(At(kIds), all.data(), std::span(all).size_bytes());
}

// One call serves neighbouring sequences with the same frequencies, which is usually all of them.
absl::Status Layers::FillAngles(const RotarySpec& rotary, float* angles) {
  const auto scaled_for = [&](const TokenRange& range) {
    return std::max(options_.lengths[range.sequence], rotary.dynamic_from);
  };
  for (auto first = shard_.begin(); first != shard_.end();) {
    const auto end = std::find_if(first, shard_.end(), [&](const TokenRange& range) {
      return scaled_for(range) != scaled_for(*first);
    });
    const std::vector<float> frequencies = rotary.FrequenciesFor(scaled_for(*first));
    kernels::AngleArgs args = {.rows = (end == shard_.end() ? rows_ : end->row) - first->row,
                               .pairs = static_cast<int>(frequencies.size()),
                               .amplitude = rotary.amplitude,
                               .positions = At<int32_t>(kPositions, first->row),
                               .out = angles + first->row * 2 * frequencies.size()};
    std::ranges::copy(frequencies, args.frequencies.begin());
    RETURN_IF_ERROR(ops_.FillAngles(args));
    first = end;
  }
  return absl::OkStatus();
}

absl::Status Layers::Tune(const Network& network) {
  WeightStream* stream = network.weights.stream.get();
  for (int i = 0; i < network.info.layers; ++i) {
    const LayerSpec& spec = network.architecture.layers[i];
    const LayerWeights& weights = network.weights.layers[i];
    const auto tune = [&](const LinearSpec& linear, const Affine& matrix, bool accumulate,
                          std::optional<kernels::Activation> activation = std::nullopt) {
      kernels::LinearArgs args = Product(linear, matrix, 0, nullptr, nullptr);
      args.accumulate = accumulate;
      args.activation = activation;
      return network.ops->Tune(args);
    };
    RETURN_IF_ERROR(tune(spec.qkv, weights.qkv, false));  // It came with the layer before.
    if (stream != nullptr) RETURN_IF_ERROR(stream->UseLayer(i, network.info.layers));
    RETURN_IF_ERROR(tune(spec.attention_out, weights.attention_out, !spec.attention_out_norm));
    if (spec.experts) continue;
    RETURN_IF_ERROR(tune(spec.up, weights.up, false,
                         spec.gated ? std::nullopt : std::optional(spec.activation)));
    RETURN_IF_ERROR(tune(spec.down, weights.down, !spec.down_norm));
  }
  return absl::OkStatus();
}

double Layers::flops_per_layer() const {
  const double attention = 4.0 * architecture_.layers.front().attention_out.inputs * longest_;
  return static_cast<double>(rows_) * (flops_per_row_ + attention);
}

// ---- Memory

std::array<int64_t, Layers::kTensors> Layers::RowBytes(const Architecture& architecture,
                                                       const ModelInfo& info) {
  std::array<int64_t, kTensors> bytes = {sizeof(int32_t), sizeof(int32_t), sizeof(int32_t)};
  const auto hold = [&](Tensor tensor, int64_t values) {
    bytes[tensor] = std::max(bytes[tensor], values * SizeOf(info.dtype));
  };
  hold(kStream, architecture.width);
  hold(kBranch, architecture.width);
  for (const LayerSpec& layer : architecture.layers) {
    hold(kQkv, layer.qkv.outputs());
    hold(kAttended, layer.attention_out.inputs);
    hold(kInner, layer.up.outputs());
    if (layer.gated) hold(kGated, layer.down.inputs);
    if (!info.fp8) continue;
    bytes[kFp8] = std::max<int64_t>(
        {bytes[kFp8], architecture.width, layer.attention_out.inputs, layer.down.inputs});
    bytes[kRowScales] = sizeof(float);
    bytes[kBlockScales] = std::max<int64_t>(bytes[kBlockScales],
                                            layer.down.inputs / kernels::kFp8Block * sizeof(float));
  }
  return bytes;
}

void Layers::CountMemory(const Architecture& architecture, DeviceKind device, ModelInfo& info) {
  const std::array<int64_t, kTensors> row_bytes = RowBytes(architecture, info);
  info.chunk_tokens = ChunkRows(device);
  for (int tensor = 0; tensor < kTensors; ++tensor) {
    (tensor >= kBranch ? info.bytes_per_chunk_token : info.bytes_per_token) += row_bytes[tensor];
  }
  for (const AttentionKind& kind : architecture.kinds) {
    info.bytes_per_token += AngleBytesPerRow(kind);
  }
  // A count of padding for each of the two ranges that a rank may hold of a sequence.
  if (architecture.padding_id) info.bytes_per_sequence += 2 * sizeof(int32_t);
}

Layers::Layers(const Network& network, const internal::Group& group, const PassOptions& options,
               std::span<const TokenRange> shard)
    : architecture_(network.architecture),
      weights_(network.weights),
      dtype_(network.info.dtype),
      device_(*network.device),
      ops_(*network.ops),
      mixture_(network.mixture.get()),
      group_(group),
      options_(options),
      shard_(shard),
      rows_(internal::CountRows(shard)),
      longest_(options.first_position + std::ranges::max(options.lengths)),
      flops_per_row_(2.0 * network.info.layer_weights / network.info.layers),
      row_bytes_(RowBytes(architecture_, network.info)) {}

absl::Status Layers::Reserve() {
  const int64_t chunk_rows = std::min(rows_, ChunkRows(device_.info().kind));
  for (int64_t row = 0; row < rows_; row += chunk_rows) {
    chunks_.push_back({row, std::min(chunk_rows, rows_ - row)});
  }
  int64_t bytes = 0;
  for (int tensor = 0; tensor < kTensors; ++tensor) {
    offsets_[tensor] = bytes;
    bytes += RoundUp((tensor >= kBranch ? chunk_rows : rows_) * row_bytes_[tensor], 256);
  }
  ASSIGN_OR_RETURN(memory_, device_.Allocate(bytes));
  for (const AttentionKind& described : architecture_.kinds) {
    AttentionSpec attention = described.attention;
    attention.dtype = dtype_;
    attention.lengths = options_.lengths;
    attention.sage = options_.sage;
    if (attention.bucketed_bias) attention.bucketed_bias->table = weights_.relative_bias;
    ASSIGN_OR_RETURN(const auto spec, internal::ValidSpec::From(std::move(attention)));
    Kind& kind = kinds_.emplace_back();
    ASSIGN_OR_RETURN(kind.angles, device_.Allocate(rows_ * AngleBytesPerRow(described)));
    RETURN_IF_ERROR(PrepareAttention(spec, static_cast<int>(kinds_.size()) - 1));
  }
  return absl::OkStatus();
}

absl::Status Layers::PrepareAttention(const internal::ValidSpec& spec, int kind) {
  if (options_.follows == nullptr) {
    ASSIGN_OR_RETURN(kinds_[kind].executor,
                     internal::Executor::Create(device_, group_, spec, options_.layout,
                                                {.kernel = options_.kernel, .strided = true}));
    return absl::OkStatus();
  }
  internal::ContextPlan plan = PlanFollowers(
      spec, options_.first_position, options_.follows->kept(kind), group_.size(), group_.rank);
  ASSIGN_OR_RETURN(kinds_[kind].follower,
                   internal::ContextExecutor::Create(device_, group_, spec, std::move(plan),
                                                     {.kernel = options_.kernel}));
  return absl::OkStatus();
}

}  // namespace ringattn::encoder
