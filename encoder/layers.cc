#include "encoder/layers.h"

#include <algorithm>

#include "base/status_macros.h"
#include "encoder/positions.h"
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
    ASSIGN_OR_RETURN(const void* x, AddAndNorm(architecture_.embedding_norm,
                                               weights_.embedding_norm, chunk, nullptr));
    return ProjectQkv(0, chunk, x);
  });
}

absl::Status Layers::Run(int layer) {
  RETURN_IF_ERROR(Attend(architecture_.layers[layer]));
  const bool last = layer + 1 == depth();
  return ForEachChunk([&](const Chunk& chunk) {
    ASSIGN_OR_RETURN(const void* x, FeedForward(layer, chunk));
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

absl::Status Layers::ProjectQkv(int layer, const Chunk& chunk, const void* in) {
  const LayerSpec& spec = architecture_.layers[layer];
  const LayerWeights& weights = weights_.layers[layer];
  RETURN_IF_ERROR(ops_.Linear(Product(spec.qkv, weights.qkv, chunk.rows, in, At(kQkv, chunk.row))));

  const auto& [attention, rotary] = architecture_.kinds[spec.kind];
  if (!rotary) return absl::OkStatus();
  return ops_.Rotate(
      {.rows = chunk.rows,
       .heads = attention.heads,
       .kv_heads = attention.kv_heads,
       .head_size = attention.head_size,
       .angles = kinds_[spec.kind].angles.data<float>() + chunk.row * attention.head_size,
       .norm_weights = weights.head_norm.data(),
       .epsilon = spec.head_norm ? spec.head_norm->epsilon : 0,
       .qkv = At(kQkv, chunk.row)});
}

// The only step of a layer that communicates. A rank with no tokens takes part too.
absl::Status Layers::Attend(const LayerSpec& spec) {
  const AttentionSpec& attention = architecture_.kinds[spec.kind].attention;
  const auto from_head = [&](int64_t head) {
    const int64_t offset = rows_ == 0 ? 0 : head * attention.head_size * SizeOf(dtype_);
    return ConstRows{At(kQkv) + offset, spec.qkv.outputs()};
  };
  return kinds_[spec.kind].executor->Run({.q = from_head(0),
                                          .k = from_head(attention.heads),
                                          .v = from_head(attention.heads + attention.kv_heads),
                                          .out = {At(kAttended)}});
}

// All of a layer that follows attention. Gives the next layer's input.
absl::StatusOr<const void*> Layers::FeedForward(int layer, const Chunk& chunk) {
  const LayerSpec& spec = architecture_.layers[layer];
  const LayerWeights& weights = weights_.layers[layer];
  std::byte* branch = At(kBranch);
  RETURN_IF_ERROR(ops_.Linear(Product(spec.attention_out, weights.attention_out, chunk.rows,
                                      At(kAttended, chunk.row), branch)));
  RETURN_IF_ERROR(NormBranch(spec.attention_out_norm, weights.attention_out_norm, chunk));
  ASSIGN_OR_RETURN(const void* x,
                   AddAndNorm(spec.attention_norm, weights.attention_norm, chunk, branch));
  if (spec.experts) {  // Their norm has left `x` in the branch.
    RETURN_IF_ERROR(mixture_->Run(spec, weights.experts, chunk.rows, branch));
    return AddAndNorm(spec.feed_forward_norm, weights.feed_forward_norm, chunk, branch);
  }

  kernels::LinearArgs up = Product(spec.up, weights.up, chunk.rows, x, At(kInner));
  if (!spec.gated) up.activation = spec.activation;
  RETURN_IF_ERROR(ops_.Linear(up));
  if (spec.gated) {
    RETURN_IF_ERROR(
        ops_.Gate({chunk.rows, spec.down.inputs, spec.activation, At(kInner), At(kGated)}));
  }
  const void* inner = At(spec.gated ? kGated : kInner);
  RETURN_IF_ERROR(ops_.Linear(Product(spec.down, weights.down, chunk.rows, inner, branch)));
  RETURN_IF_ERROR(NormBranch(spec.down_norm, weights.down_norm, chunk));
  return AddAndNorm(spec.feed_forward_norm, weights.feed_forward_norm, chunk, branch);
}

absl::Status Layers::NormBranch(const std::optional<NormSpec>& spec, const Affine& weights,
                                const Chunk& chunk) {
  if (!spec) return absl::OkStatus();
  return ops_.Norm(
      Normalization(*spec, weights, chunk.rows, architecture_.width, At(kBranch), At(kBranch)));
}

// Adds `branch`, which may be null, to the stream. Gives the place of the normalised sum.
absl::StatusOr<const void*> Layers::AddAndNorm(const NormSpec& spec, const Affine& weights,
                                               const Chunk& chunk, const void* branch) {
  std::byte* stream = At(kStream, chunk.row);
  std::byte* out = spec.replaces_stream ? stream : At(kBranch);
  kernels::NormArgs args =
      Normalization(spec, weights, chunk.rows, architecture_.width, stream, out);
  args.residual = branch;
  args.sum = spec.replaces_stream ? nullptr : stream;
  RETURN_IF_ERROR(ops_.Norm(args));
  return out;
}

absl::Status Layers::UploadTokens(std::span<const int32_t> ids) {
  std::vector<int32_t> positions;
  if (architecture_.padding_id) {
    ASSIGN_OR_RETURN(positions,
                     PositionsPastPadding(device_, group_, options_.lengths, options_.layout, ids,
                                          *architecture_.padding_id));
  } else {
    positions = PositionsOf(shard_);
  }
  if (!options_.token_types.empty()) {
    RETURN_IF_ERROR(device_.Upload(At(kTypes), options_.token_types.data(), ids.size_bytes()));
  }
  RETURN_IF_ERROR(device_.Upload(At(kIds), ids.data(), ids.size_bytes()));
  return device_.Upload(At(kPositions), positions.data(), ids.size_bytes());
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

// ---- Memory

std::array<int64_t, Layers::kTensors> Layers::RowBytes(const Architecture& architecture,
                                                       DType dtype) {
  std::array<int64_t, kTensors> bytes = {sizeof(int32_t), sizeof(int32_t), sizeof(int32_t)};
  const auto hold = [&](Tensor tensor, int64_t values) {
    bytes[tensor] = std::max(bytes[tensor], values * SizeOf(dtype));
  };
  hold(kStream, architecture.width);
  hold(kBranch, architecture.width);
  for (const LayerSpec& layer : architecture.layers) {
    hold(kQkv, layer.qkv.outputs());
    hold(kAttended, layer.attention_out.inputs);
    hold(kInner, layer.up.outputs());
    if (layer.gated) hold(kGated, layer.down.inputs);
  }
  return bytes;
}

void Layers::CountMemory(const Architecture& architecture, DeviceKind device, ModelInfo& info) {
  const std::array<int64_t, kTensors> row_bytes = RowBytes(architecture, info.dtype);
  for (int tensor = 0; tensor < kTensors; ++tensor) {
    if (tensor >= kBranch) {
      info.fixed_bytes += ChunkRows(device) * row_bytes[tensor];
    } else {
      info.bytes_per_token += row_bytes[tensor];
    }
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
      flops_per_row_(2.0 * network.info.layer_weights / network.info.layers),
      row_bytes_(RowBytes(architecture_, dtype_)) {}

absl::Status Layers::Reserve() {
  const int64_t chunk_rows = std::min(rows_, ChunkRows(device_.info().kind));
  for (int64_t row = 0; row < rows_; row += chunk_rows) {
    chunks_.push_back({row, std::min(chunk_rows, rows_ - row)});
  }
  for (int tensor = 0; tensor < kTensors; ++tensor) {
    const int64_t rows = tensor >= kBranch ? chunk_rows : rows_;
    ASSIGN_OR_RETURN(tensors_[tensor], device_.Allocate(rows * row_bytes_[tensor]));
  }
  for (const AttentionKind& described : architecture_.kinds) {
    AttentionSpec attention = described.attention;
    attention.dtype = dtype_;
    attention.lengths = options_.lengths;
    attention.sage = options_.sage;
    if (attention.bucketed_bias) attention.bucketed_bias->table = weights_.relative_bias;
    ASSIGN_OR_RETURN(const auto spec, internal::ValidSpec::From(std::move(attention)));
    Kind& kind = kinds_.emplace_back();
    ASSIGN_OR_RETURN(kind.angles, device_.Allocate(rows_ * AngleBytesPerRow(described)));
    ASSIGN_OR_RETURN(kind.executor,
                     internal::Executor::Create(device_, group_, spec, options_.layout,
                                                {.kernel = options_.kernel, .strided = true}));
  }
  return absl::OkStatus();
}

}  // namespace ringattn::encoder
