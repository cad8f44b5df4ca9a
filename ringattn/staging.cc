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

absl::StatusOr<AttentionTensors> CheckTensors(const Assignment& job, AttentionTensors tensors) {
  const AttentionSpec& spec = *job.spec;
  const int64_t queries = job.query_rows;
  const int64_t keys = job.key_rows;
  const bool copied = job.format.padded || job.mesh().head_groups > 1;
  const int alignment = copied ? SizeOf(spec.dtype) : job.format.alignment;
  const RowRules local = {spec.dtype, alignment, true};
  const RowRules sent = {spec.dtype, alignment,
                         job.strided || copied || job.plan.steps.size() == 1};
  RETURN_IF_ERROR(CheckRows("q", tensors.q, queries, spec.heads * spec.head_size, local));
  RETURN_IF_ERROR(CheckRows("k", tensors.k, keys, spec.kv_heads * spec.head_size, sent));
  RETURN_IF_ERROR(CheckRows("v", tensors.v, keys, spec.kv_heads * spec.v_head_size, sent));
  RETURN_IF_ERROR(CheckRows("out", tensors.out, queries, spec.heads * spec.v_head_size, local));
  if (spec.dense_bias && tensors.dense_bias == nullptr && job.plan.query_rows > 0 &&
      job.plan.max_key_rows > 0) {
    return absl::InvalidArgumentError("dense_bias is null, but the spec has one");
  }
  if (tensors.block_mask != nullptr && (!spec.block_mask || job.spec.kept_blocks())) {
    return absl::InvalidArgumentError(
        absl::StrCat("block_mask is set in the tensors, but the spec ",
                     spec.block_mask ? "already has its values" : "has none"));
  }
  if (tensors.block_mask == nullptr && !job.spec.kept_blocks() &&
      ShapeOf(spec.block_mask).bytes() > 0) {
    return absl::InvalidArgumentError(
        "block_mask is null in the tensors, but the spec has one without its values");
  }
  return tensors;
}

absl::StatusOr<kernels::Operands> Staging::Before(const AttentionTensors& tensors) {
  const AttentionSpec& spec = *job_.spec;
  const HeadFormat& format = job_.format;
  const TensorOffsets& staged = job_.space.staged;
  kernels::Operands operands = {.key_rows = job_.key_rows,
                                .out = tensors.out,
                                .lse = tensors.lse,
                                .dense_bias = tensors.dense_bias,
                                .block_mask = tensors.block_mask};
  ASSIGN_OR_RETURN(operands.q,
                   Bring(tensors.q, Side::kQuery, spec.head_size, format.qk_size, staged.q));
  ASSIGN_OR_RETURN(operands.k,
                   Bring(tensors.k, Side::kKey, spec.head_size, format.qk_size, staged.k));
  ASSIGN_OR_RETURN(operands.v,
                   Bring(tensors.v, Side::kKey, spec.v_head_size, format.v_size, staged.v));
  if (format.padded) operands.out = {scratch_.data() + staged.out, spec.heads * format.v_size};
  return operands;
}

absl::Status Staging::After(const AttentionTensors& tensors) {
  if (!job_.format.padded) return absl::OkStatus();
  const AttentionSpec& spec = *job_.spec;
  const int size = job_.format.v_size;
  return device_.CopyHeads({.dtype = spec.dtype,
                            .rows = job_.query_rows,
                            .heads = spec.heads,
                            .from = {scratch_.data() + job_.space.staged.out, spec.heads * size},
                            .from_size = size,
                            .to = tensors.out,
                            .to_size = spec.v_head_size});
}

absl::StatusOr<ConstRows> Staging::Bring(ConstRows from, Side side, int size, int padded_size,
                                         int64_t offset) {
  const bool keys = side == Side::kKey;
  const int heads = keys ? job_.spec->kv_heads : job_.spec->heads;
  const Rows packed = {scratch_.data() + offset, heads * padded_size};
  const bool sent = keys && job_.plan.steps.size() > 1 && !job_.spec->sage;
  if (!job_.format.padded && (!sent || from.stride == packed.stride)) return from;
  RETURN_IF_ERROR(device_.CopyHeads({.dtype = job_.spec->dtype,
                                     .rows = keys ? job_.key_rows : job_.query_rows,
                                     .heads = heads,
                                     .from = from,
                                     .from_size = size,
                                     .to = packed,
                                     .to_size = padded_size}));
  return ConstRows{packed.data, packed.stride};
}

}  // namespace ringattn::internal
