#include "ringattn/staging.h"

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace ringattn::internal {
namespace {

struct RowRules {
  DType dtype;
  int alignment;
  bool strided;
};

template <typename Pointer>
absl::Status CheckRows(const char* name, BasicRows<Pointer>& tensor, int64_t rows, int64_t width,
                       const RowRules& rules) {
  if (tensor.stride == 0 || rows == 0) tensor.stride = width;
  if (rows == 0) return absl::OkStatus();
  const auto invalid = [&](const auto&... parts) {
    return absl::InvalidArgumentError(absl::StrCat(name, parts...));
  };
  if (tensor.data == nullptr) return invalid(".data is null, but this rank has ", rows, " rows");
  if (const auto address = reinterpret_cast<uintptr_t>(tensor.data);
      address % rules.alignment != 0) {
    return invalid(".data is address ", address, ", but must be aligned to ", rules.alignment,
                   " bytes");
  }
  constexpr int64_t kMaxStride = int64_t{1} << 30;
  const int64_t step = rules.alignment / SizeOf(rules.dtype);
  if (tensor.stride < width || tensor.stride > kMaxStride || tensor.stride % step != 0) {
    return invalid(".stride is ", tensor.stride, ", but must be a multiple of ", step, " from ",
                   width, " to ", kMaxStride);
  }
  if (tensor.stride != width && !rules.strided) {
    return invalid(".stride is ", tensor.stride, ", but must be ", width,
                   " unless the `strided` option is set");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<AttentionTensors> Staging::Check(AttentionTensors tensors) const {
  const AttentionSpec& spec = *job_.spec;
  const int64_t queries = job_.query_rows(job_.group).length;
  const int64_t keys = job_.key_rows(job_.group).length;
  const bool copied = job_.format.padded || job_.mesh.head_groups > 1;
  const int alignment = copied ? SizeOf(spec.dtype) : job_.format.alignment;
  const RowRules local = {spec.dtype, alignment, true};
  const RowRules sent = {spec.dtype, alignment,
                         job_.strided || copied || job_.plan.steps.size() == 1};
  RETURN_IF_ERROR(CheckRows("q", tensors.q, queries, spec.heads * spec.head_size, local));
  RETURN_IF_ERROR(CheckRows("k", tensors.k, keys, spec.kv_heads * spec.head_size, sent));
  RETURN_IF_ERROR(CheckRows("v", tensors.v, keys, spec.kv_heads * spec.v_head_size, sent));
  RETURN_IF_ERROR(CheckRows("out", tensors.out, queries, spec.heads * spec.v_head_size, local));
  if (spec.dense_bias && tensors.dense_bias == nullptr && job_.plan.query_rows > 0 &&
      job_.plan.max_key_rows > 0) {
    return absl::InvalidArgumentError("dense_bias is null, but the spec has one");
  }
  return tensors;
}

absl::StatusOr<kernels::Operands> Staging::Before(const AttentionTensors& tensors) {
  const AttentionSpec& spec = *job_.spec;
  const HeadFormat& format = job_.format;
  const TensorOffsets& staged = job_.space.staged;
  const TensorOffsets& received = job_.space.received;
  const Part q = {spec.dtype, spec.head_size, format.qk_size, staged.q, received.q};
  const Part k = {spec.dtype, spec.head_size, format.qk_size, staged.k, received.k};
  const Part v = {spec.dtype, spec.v_head_size, format.v_size, staged.v, received.v};

  kernels::Operands operands = {.key_rows = job_.plan.key_rows,
                                .out = tensors.out,
                                .lse = tensors.lse,
                                .dense_bias = tensors.dense_bias};
  ASSIGN_OR_RETURN(operands.q, Bring(tensors.q, q, Side::kQuery));
  ASSIGN_OR_RETURN(operands.k, Bring(tensors.k, k, Side::kKey));
  ASSIGN_OR_RETURN(operands.v, Bring(tensors.v, v, Side::kKey));
  RETURN_IF_ERROR(exchange_.Start());
  RETURN_IF_ERROR(exchange_.Finish());

  const bool all_to_all = job_.mesh.head_groups > 1;
  if (all_to_all || format.padded) {
    operands.out = {scratch_ + staged.out, job_.heads(job_.group).query.count * format.v_size};
  }
  // Another rank may want the log-sum-exp even if this one does not.
  if (all_to_all) operands.lse = reinterpret_cast<float*>(scratch_ + staged.lse);
  return operands;
}

absl::Status Staging::After(const AttentionTensors& tensors) {
  const AttentionSpec& spec = *job_.spec;
  const Workspace& space = job_.space;
  const Part out = {spec.dtype, spec.v_head_size, job_.format.v_size, space.staged.out,
                    space.received.out};
  if (job_.mesh.head_groups == 1) {
    return job_.format.padded ? Unpack(out, tensors.out) : absl::OkStatus();
  }
  const Part lse = {DType::kF32, 1, 1, space.staged.lse, space.received.lse};
  Return(out);
  Return(lse);
  RETURN_IF_ERROR(exchange_.Start());
  RETURN_IF_ERROR(exchange_.Finish());
  RETURN_IF_ERROR(Unpack(out, tensors.out));
  return tensors.lse == nullptr ? absl::OkStatus() : Unpack(lse, {tensors.lse, spec.heads});
}

absl::StatusOr<ConstRows> Staging::Bring(ConstRows from, const Part& part, Side side) {
  if (job_.mesh.head_groups > 1) return Scatter(from, part, side);
  const bool keys = side == Side::kKey;
  const int heads = keys ? job_.spec->kv_heads : job_.spec->heads;
  const int64_t width = heads * part.padded_size;
  const bool sent = keys && job_.plan.steps.size() > 1 && !job_.spec->sage;
  if (!job_.format.padded && (!sent || from.stride == width)) return from;
  const int64_t rows = keys ? job_.plan.key_rows : job_.plan.query_rows;
  RETURN_IF_ERROR(Pack(from, part, rows, {0, heads}, scratch_ + part.staged));
  return ConstRows{scratch_ + part.staged, width};
}

// Gives each head group its heads of this rank's rows, and gets this group's heads of all theirs.
absl::StatusOr<ConstRows> Staging::Scatter(ConstRows from, const Part& part, Side side) {
  const bool keys = side == Side::kKey;
  const auto rows_of = [&](int group) {
    return keys ? job_.key_rows(group) : job_.query_rows(group);
  };
  const auto heads_of = [&](int group) {
    return keys ? job_.heads(group).kv : job_.heads(group).query;
  };
  const RowRun own_rows = rows_of(job_.group);
  const int own_heads = heads_of(job_.group).count;
  std::byte* packed = scratch_ + part.staged;
  for (int group = 0; group < job_.mesh.head_groups; ++group) {
    const HeadRange heads = heads_of(group);
    const int64_t destination = part.received + part.Bytes(own_rows.row, heads.count);
    if (group == job_.group) {
      RETURN_IF_ERROR(Pack(from, part, own_rows.length, heads, exchange_.inbox(destination)));
      continue;
    }
    const int peer = job_.RankOf(job_.position, group);
    const int64_t bytes = part.Bytes(own_rows.length, heads.count);
    RETURN_IF_ERROR(Pack(from, part, own_rows.length, heads, packed));
    exchange_.AddSend(peer, packed, bytes, destination);
    packed += bytes;
    const RowRun rows = rows_of(group);
    exchange_.AddReceive(peer, part.received + part.Bytes(rows.row, own_heads),
                         part.Bytes(rows.length, own_heads));
  }
  return ConstRows{exchange_.inbox(part.received), own_heads * part.padded_size};
}

absl::Status Staging::Pack(ConstRows from, const Part& part, int64_t rows, HeadRange heads,
                           void* to) {
  if (rows == 0 || heads.count == 0) return absl::OkStatus();
  const auto* first =
      static_cast<const std::byte*>(from.data) + heads.first * part.size * SizeOf(part.dtype);
  return device_.CopyHeads({.dtype = part.dtype,
                            .rows = rows,
                            .heads = heads.count,
                            .from = {first, from.stride},
                            .from_size = part.size,
                            .to = {to, heads.count * part.padded_size},
                            .to_size = part.padded_size});
}

// Sends each rank this group's results for its rows. They arrive one head group after another.
void Staging::Return(const Part& part) {
  const HeadRange own_heads = job_.heads(job_.group).query;
  const int64_t own_rows = job_.query_rows(job_.group).length;
  for (int group = 0; group < job_.mesh.head_groups; ++group) {
    if (group == job_.group) continue;
    const int peer = job_.RankOf(job_.position, group);
    const RowRun rows = job_.query_rows(group);
    const HeadRange heads = job_.heads(group).query;
    exchange_.AddSend(peer, scratch_ + part.staged + part.Bytes(rows.row, own_heads.count),
                      part.Bytes(rows.length, own_heads.count),
                      part.received + part.Bytes(rows.length, own_heads.first));
    exchange_.AddReceive(peer, part.received + part.Bytes(own_rows, heads.first),
                         part.Bytes(own_rows, heads.count));
  }
}

absl::Status Staging::Unpack(const Part& part, Rows to) {
  const RowRun rows = job_.query_rows(job_.group);
  for (int group = 0; group < job_.mesh.head_groups; ++group) {
    const HeadRange heads = job_.heads(group).query;
    if (rows.length == 0 || heads.count == 0) continue;
    const std::byte* from =
        group == job_.group ? scratch_ + part.staged + part.Bytes(rows.row, heads.count)
                            : exchange_.inbox(part.received + part.Bytes(rows.length, heads.first));
    auto* first = static_cast<std::byte*>(to.data) + heads.first * part.size * SizeOf(part.dtype);
    RETURN_IF_ERROR(device_.CopyHeads({.dtype = part.dtype,
                                       .rows = rows.length,
                                       .heads = heads.count,
                                       .from = {from, heads.count * part.padded_size},
                                       .from_size = part.padded_size,
                                       .to = {first, to.stride},
                                       .to_size = part.size}));
  }
  return absl::OkStatus();
}

}  // namespace ringattn::internal
