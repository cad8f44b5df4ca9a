#include "encoder/prefix.h"

#include <algorithm>

#include "base/status_macros.h"
#include "ringattn/context_executor.h"
#include "ringattn/plan/workspace.h"

namespace ringattn::encoder {

using internal::CountRows;

absl::Status Prefix::Reserve(const Network& network, std::span<const TokenRange> shard,
                             int64_t tokens, int layers) {
  device_ = network.device;
  rows_ = CountRows(shard);
  for (const LayerKind& kind : network.info.layer_kinds) {
    AttentionSpec attention = kind.attention;
    attention.lengths = {tokens};
    attention.bucketed_bias.reset();
    ASSIGN_OR_RETURN(const auto spec, internal::ValidSpec::From(std::move(attention)));
    kinds_.push_back(
        {spec, {spec, device_->info().kind}, internal::KeptKeys(shard, tokens, spec.mask())});
  }
  int64_t bytes = 0;
  for (const LayerSpec& layer : std::span(network.architecture.layers).first(layers)) {
    const auto& [spec, format, kept] = kinds_[layer.kind];
    const int64_t rows = std::max<int64_t>(CountRows(kept), 1);
    layers_.push_back({layer.kind, internal::Carve(bytes, format.QkBytes(rows, spec->kv_heads)),
                       internal::Carve(bytes, format.VBytes(rows, spec->kv_heads))});
  }
  ASSIGN_OR_RETURN(memory_, device_->Allocate(bytes));
  return absl::OkStatus();
}

absl::Status Prefix::Keep(int layer, ConstRows k, ConstRows v) {
  const Kind& kind = kinds_[layers_[layer].kind];
  const int64_t rows = CountRows(kind.kept);
  const auto copy = [&](ConstRows from, int size, int64_t offset, int padded_size) {
    const int64_t skipped = (rows_ - rows) * from.stride * SizeOf(kind.spec->dtype);
    from.data = static_cast<const std::byte*>(from.data) + skipped;
    return internal::CopyPadded(*device_, kind.spec->dtype, rows, kind.spec->kv_heads, from, size,
                                memory_.data() + offset, padded_size);
  };
  RETURN_IF_ERROR(copy(k, kind.spec->head_size, layers_[layer].k, kind.format.qk_size));
  return copy(v, kind.spec->v_head_size, layers_[layer].v, kind.format.v_size);
}

kernels::Operands Prefix::Read(int layer) const {
  const auto& [spec, format, kept] = kinds_[layers_[layer].kind];
  const int64_t heads = spec->kv_heads;
  return {.k = {memory_.data() + layers_[layer].k, heads * format.qk_size},
          .v = {memory_.data() + layers_[layer].v, heads * format.v_size},
          .key_rows = CountRows(kept)};
}

}  // namespace ringattn::encoder
