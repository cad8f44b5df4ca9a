#include "tests/service/calls.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/convert.h"

namespace ringattn::test {
namespace {

// Each sequence has some padding, even the longest.
int64_t PaddedLength(const std::vector<int64_t>& lengths) { return std::ranges::max(lengths) + 1; }

// The real rows of a result. False if a padding row holds anything but `padding`.
bool Unpad(const client::Tensor& tensor, const std::vector<int64_t>& lengths, bool padded,
           float padding, std::vector<float>& rows) {
  const auto dtype = static_cast<DType>(tensor.dtype - 1);
  rows.resize(tensor.data.size() / SizeOf(dtype));
  kernels::ToFloat(dtype, tensor.data.data(), rows.data(), std::ssize(rows));
  if (!padded) return true;
  const std::vector<float> all = std::exchange(rows, {});
  const int64_t span = std::ssize(all) / std::ssize(lengths);
  const int64_t width = span / PaddedLength(lengths);
  for (int64_t i = 0; i < std::ssize(all); ++i) {
    if (i % span < lengths[i / span] * width) {
      rows.push_back(all[i]);
    } else if (all[i] != padding) {
      return false;
    }
  }
  return true;
}

}  // namespace

AttendCall::AttendCall(AttentionSpec given, int cp_size, TensorForm form)
    : spec_(std::move(given)), form_(form), inputs_(RandomInputs(spec_, 1)) {
  const AttentionSpec& spec = spec_;
  header.mutable_execution()->set_cp_size(cp_size);
  header.mutable_input_lengths()->mutable_values()->Add(spec.lengths.begin(), spec.lengths.end());
  for (const int64_t length : spec.kv_lengths) header.mutable_kv_lengths()->add_values(length);
  v1::AttentionOptions& options = *header.mutable_options();
  options.set_q_scaling(spec.q_scaling);
  options.set_softcap(spec.softcap);
  options.set_causal(spec.causal);
  if (spec.window) {
    options.mutable_window()->set_left(spec.window->left);
    options.mutable_window()->set_right(spec.window->right);
  }
  if (const auto& mask = spec.block_mask) {
    *header.mutable_block_mask() =
        client::PackBlockMask(*mask->kept, mask->heads, mask->query_blocks, mask->key_blocks,
                              mask->block_size)
            .value();
  }

  if (form.fused) {
    const int64_t width = int64_t{spec.heads} * spec.head_size;
    std::vector<float> qkv;
    for (int64_t at = 0; at < std::ssize(inputs_.q); at += width) {
      for (const auto* part : {&inputs_.q, &inputs_.k, &inputs_.v}) {
        qkv.insert(qkv.end(), part->begin() + at, part->begin() + at + width);
      }
    }
    options.set_num_heads(spec.heads);
    AddRows("qkv", spec.lengths, {3 * width}, qkv);
  } else {
    const auto& keys = spec.kv_lengths.empty() ? spec.lengths : spec.kv_lengths;
    const int kv_heads = spec.kv_heads > 0 ? spec.kv_heads : spec.heads;
    AddRows("q", spec.lengths, {spec.heads, spec.head_size}, inputs_.q);
    AddRows("k", keys, {kv_heads, spec.head_size}, inputs_.k);
    AddRows("v", keys, {kv_heads, spec.v_head_size > 0 ? spec.v_head_size : spec.head_size},
            inputs_.v);
  }

  if (!spec.alibi_slopes.empty()) {
    AddTensor("alibi_slopes", DType::kF32, {spec.heads}, spec.alibi_slopes);
  }
  if (const auto& bias = spec.bucketed_bias) {
    options.set_max_distance(bias->max_distance);
    AddTensor("relative_attention_bias", spec.dtype, {spec.heads, bias->buckets}, bias->table);
  }
  if (const auto& bias = spec.dense_bias) {
    AddTensor("relative_attention_bias", bias->dtype, {spec.heads, bias->queries, bias->keys},
              inputs_.dense_bias);
  }
}

void AttendCall::AddTensor(const std::string& name, DType dtype, const std::vector<int64_t>& shape,
                           const std::vector<float>& values) {
  v1::TensorInfo& info = *header.add_tensors();
  info.set_name(name);
  info.set_dtype(static_cast<v1::DType>(static_cast<int>(dtype) + 1));
  info.mutable_shape()->Add(shape.begin(), shape.end());
  bytes[name].resize(values.size() * SizeOf(dtype));
  kernels::FromFloat(dtype, values.data(), bytes[name].data(), std::ssize(values));
}

void AttendCall::AddRows(const std::string& name, const std::vector<int64_t>& lengths,
                         std::vector<int64_t> shape, const std::vector<float>& values) {
  const int64_t width = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  if (!form_.padded) {
    shape.insert(shape.begin(), std::ssize(values) / width);
    return AddTensor(name, spec_.dtype, shape, values);
  }
  std::vector<float> padded;
  auto next = values.begin();
  for (const int64_t length : lengths) {
    padded.insert(padded.end(), next, next + length * width);
    padded.insert(padded.end(), (PaddedLength(lengths) - length) * width, NAN);
    next += length * width;
  }
  shape.insert(shape.begin(), {std::ssize(lengths), PaddedLength(lengths)});
  AddTensor(name, spec_.dtype, shape, padded);
}

absl::StatusOr<client::AttendResult> AttendCall::Run(const client::Client& client,
                                                     const client::CallOptions& options) const {
  client::TensorBytes tensors;
  for (const auto& [name, data] : bytes) tensors[name] = std::as_bytes(std::span(data));
  return client.Attend(header, tensors, options);
}

testing::AssertionResult AttendCall::IsRight(
    const absl::StatusOr<client::AttendResult>& result) const {
  if (!result.ok()) return testing::AssertionFailure() << result.status();
  std::vector<float> out, lse;
  if (!Unpad(result->out, spec_.lengths, form_.padded, 0, out) ||
      !Unpad(result->lse, spec_.lengths, form_.padded, -INFINITY, lse)) {
    return testing::AssertionFailure() << "a padding row is wrong";
  }
  const Expected want = ReferenceAttention(spec_, inputs_);
  if (out.size() != want.out.size() || lse.size() != want.lse.size()) {
    return testing::AssertionFailure() << "a result has the wrong size";
  }
  const double error = out.empty() ? 0 : RelativeError(out, want.out);
  const double drift = LseError(lse, want.lse);
  if (error <= Tolerance(spec_.dtype) && drift <= kLseTolerance) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "out is off by " << error << " and lse by " << drift;
}

EncodeCall::EncodeCall(const TinyBert& model, const std::vector<int64_t>& lengths, int cp_size,
                       v1::Pooling pooling) {
  request.mutable_execution()->set_cp_size(cp_size);
  request.set_pooling(pooling);
  const std::vector<int32_t> ids = RandomIds(lengths);
  const std::vector<double> hidden = model.Reference(ids, lengths);
  if (pooling == v1::POOLING_NONE) expected_ = hidden;
  int64_t start = 0;
  for (const int64_t length : lengths) {
    const int64_t end = start + length;
    request.add_sequences()->mutable_ids()->Add(ids.begin() + start, ids.begin() + end);
    const int64_t first = pooling == v1::POOLING_LAST ? end - 1 : start;
    const int64_t last = pooling == v1::POOLING_CLS ? start + 1 : end;
    for (int column = 0; pooling != v1::POOLING_NONE && column < model.width(); ++column) {
      double sum = 0, weights = 0, most = hidden[first * model.width() + column];
      for (int64_t row = first; row < last; ++row) {
        const double value = hidden[row * model.width() + column];
        const double weight = pooling == v1::POOLING_WEIGHTED_MEAN ? row - start + 1 : 1;
        sum += weight * value;
        weights += weight;
        most = std::max(most, value);
      }
      if (pooling == v1::POOLING_SQRT_MEAN) weights = std::sqrt(weights);
      expected_.push_back(pooling == v1::POOLING_MAX ? most : sum / weights);
    }
    start = end;
  }
}

EncodeCall& EncodeCall::Times(int count) {
  const auto sequences = request.sequences();
  const std::vector<double> expected = expected_;
  for (int copy = 1; copy < count; ++copy) {
    request.mutable_sequences()->MergeFrom(sequences);
    expected_.insert(expected_.end(), expected.begin(), expected.end());
  }
  return *this;
}

absl::StatusOr<client::EncodeResult> EncodeCall::Run(const client::Client& client) const {
  return client.Encode(request, {.timeout = kLongEnough});
}

testing::AssertionResult EncodeCall::IsRight(const absl::StatusOr<client::EncodeResult>& result,
                                             double tolerance) const {
  if (!result.ok()) return testing::AssertionFailure() << result.status();
  if (result->values.size() != expected_.size()) {
    return testing::AssertionFailure() << "the result has the wrong size";
  }
  const double error = RelativeError(result->values, expected_);
  if (error <= tolerance) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the result is off by " << error;
}

}  // namespace ringattn::test
