#include "daemon/wire.h"

#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"

namespace ringattn::daemon {
namespace {

using Triples = google::protobuf::RepeatedField<int64_t>;

std::vector<TokenRange> RangesOf(const Triples& triples) {
  std::vector<TokenRange> shard;
  for (int at = 0; at + 2 < triples.size(); at += 3) {
    internal::AppendTokens(shard, triples[at], triples[at + 1], triples[at + 2]);
  }
  return shard;
}

void AddRanges(const std::vector<TokenRange>& shard, Triples& triples) {
  for (const TokenRange& range : shard) {
    for (const int64_t value : {range.sequence, range.position, range.length}) triples.Add(value);
  }
}

}  // namespace

static_assert(static_cast<int>(DType::kBF16) + 1 == v1::DTYPE_BF16);
static_assert(static_cast<int>(KernelKind::kCudnn) == v1::KERNEL_CUDNN);
static_assert(static_cast<int>(Strategy::kHybrid) == v1::STRATEGY_HYBRID);

Sage FromProto(const v1::Sage& sage) { return {sage.q_block(), sage.k_block(), sage.v_block()}; }

v1::Sage ToProto(const Sage& sage) {
  v1::Sage blocks;
  blocks.set_q_block(sage.q_block);
  blocks.set_k_block(sage.k_block);
  blocks.set_v_block(sage.v_block);
  return blocks;
}

absl::Status FromProto(const internal::Failure& failure) {
  const auto code = static_cast<absl::StatusCode>(failure.code());
  return {code == absl::StatusCode::kOk ? absl::StatusCode::kUnknown : code, failure.message()};
}

internal::Failure ToProto(const absl::Status& status) {
  internal::Failure failure;
  failure.set_code(status.raw_code());
  failure.set_message(absl::StrCat(status.message()));
  return failure;
}

AttentionSpec FromProto(const internal::Attention& attention, DType bias_dtype) {
  AttentionSpec spec = {
      .dtype = FromProto(attention.dtype()),
      .heads = attention.heads(),
      .kv_heads = attention.kv_heads(),
      .head_size = attention.head_size(),
      .v_head_size = attention.v_head_size(),
      .lengths = {attention.lengths().begin(), attention.lengths().end()},
      .kv_lengths = {attention.kv_lengths().begin(), attention.kv_lengths().end()},
      .q_scaling = attention.q_scaling(),
      .softcap = attention.softcap(),
      .causal = attention.causal(),
  };
  if (attention.has_window()) spec.window = {attention.window().left(), attention.window().right()};
  if (attention.alibi()) spec.alibi_slopes.resize(spec.heads);
  if (attention.buckets() > 0) {
    spec.bucketed_bias = {attention.buckets(), attention.max_distance(),
                          std::vector<float>(int64_t{spec.heads} * attention.buckets())};
  }
  if (attention.dense_bias()) {
    spec.dense_bias = {bias_dtype, attention.dense_queries(), attention.dense_keys()};
  }
  if (attention.has_sage()) spec.sage = FromProto(attention.sage());
  return spec;
}

internal::Attention ToProto(const AttentionSpec& spec) {
  internal::Attention attention;
  attention.set_dtype(ToProto(spec.dtype));
  attention.set_heads(spec.heads);
  attention.set_kv_heads(spec.kv_heads);
  attention.set_head_size(spec.head_size);
  attention.set_v_head_size(spec.v_head_size);
  attention.mutable_lengths()->Add(spec.lengths.begin(), spec.lengths.end());
  attention.mutable_kv_lengths()->Add(spec.kv_lengths.begin(), spec.kv_lengths.end());
  attention.set_q_scaling(spec.q_scaling);
  attention.set_softcap(spec.softcap);
  attention.set_causal(spec.causal);
  if (spec.window) {
    attention.mutable_window()->set_left(spec.window->left);
    attention.mutable_window()->set_right(spec.window->right);
  }
  attention.set_alibi(!spec.alibi_slopes.empty());
  if (spec.bucketed_bias) {
    attention.set_buckets(spec.bucketed_bias->buckets);
    attention.set_max_distance(spec.bucketed_bias->max_distance);
  }
  if (spec.dense_bias) {
    attention.set_dense_bias(true);
    attention.set_dense_queries(spec.dense_bias->queries);
    attention.set_dense_keys(spec.dense_bias->keys);
  }
  if (spec.sage) *attention.mutable_sage() = ToProto(*spec.sage);
  return attention;
}

internal::Hardware FromProto(const internal::Rates& rates) {
  return {.flops = rates.flops(),
          .f32_flops = rates.f32_flops(),
          .node_bytes = rates.node_bytes(),
          .network_bytes = rates.network_bytes(),
          .latency_seconds = rates.latency_seconds()};
}

internal::Rates ToProto(const internal::Hardware& hardware) {
  internal::Rates rates;
  rates.set_flops(hardware.flops);
  rates.set_f32_flops(hardware.f32_flops);
  rates.set_node_bytes(hardware.node_bytes);
  rates.set_network_bytes(hardware.network_bytes);
  rates.set_latency_seconds(hardware.latency_seconds);
  return rates;
}

internal::Layout LayoutOf(const internal::Task& task) {
  internal::Layout layout = {
      .mesh = {.head_groups = task.head_groups(), .ring_size = task.ring_size()},
      .order = task.zigzag() ? internal::TokenOrder::kZigzag : internal::TokenOrder::kContiguous,
      .head_order = {task.head_order().begin(), task.head_order().end()},
      .head_starts = {task.head_starts().begin(), task.head_starts().end()}};
  if (task.shards().empty()) return layout;
  Shards shards;
  for (const internal::Shard& shard : task.shards()) {
    shards.queries.push_back(RangesOf(shard.queries()));
    shards.keys.push_back(RangesOf(shard.keys()));
  }
  layout.shards = std::make_shared<const Shards>(std::move(shards));
  return layout;
}

void SetLayout(const internal::Layout& layout, internal::Task& task) {
  task.set_head_groups(layout.mesh.head_groups);
  task.set_ring_size(layout.mesh.ring_size);
  task.set_zigzag(layout.order == internal::TokenOrder::kZigzag);
  task.mutable_head_order()->Assign(layout.head_order.begin(), layout.head_order.end());
  task.mutable_head_starts()->Assign(layout.head_starts.begin(), layout.head_starts.end());
  for (int rank = 0; layout.shards && rank < layout.mesh.ranks(); ++rank) {
    internal::Shard& shard = *task.add_shards();
    AddRanges(layout.shards->queries[rank], *shard.mutable_queries());
    AddRanges(layout.shards->keys[rank], *shard.mutable_keys());
  }
}

}  // namespace ringattn::daemon
