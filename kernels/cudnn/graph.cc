#include "kernels/cudnn/graph.h"

#include <cmath>
#include <initializer_list>
#include <utility>

namespace ringattn::kernels::cudnn {
namespace {

using enum Attribute;
using Dimensions = std::array<int64_t, 4>;  // Pieces, heads, rows and columns.

// The ids of the tensors that a variant pack binds. Virtual tensors come after them.
constexpr int64_t DataId(int tensor) { return 1 + tensor; }
constexpr int64_t OffsetsId(int tensor) { return 1 + kTensors + tensor; }
enum : int64_t {
  kQueryLengthsId = OffsetsId(kTensors),
  kKeyLengthsId,
  kScaleId,
  kPaddingScoreId,
  kFutureScoreId,
  kFirstVirtualId,
};

struct Node {
  Descriptor tensor;
  Dimensions dimensions;
};

DataType ToDataType(DType dtype) { return dtype == DType::kF16 ? DataType::kF16 : DataType::kBF16; }

Dimensions Dense(const Dimensions& d) { return {d[1] * d[2] * d[3], d[2] * d[3], d[3], 1}; }

// Not yet finalised.
Descriptor Describe(int64_t id, DataType type, const Dimensions& dimensions,
                    const Dimensions& strides, int64_t alignment = 16) {
  return Descriptor(DescriptorType::kTensor)
      .Set(kTensorId, id)
      .Set(kTensorDataType, type)
      .Set(kTensorDimensions, dimensions)
      .Set(kTensorStrides, strides)
      .Set(kTensorAlignment, alignment);
}

Node List(int64_t id, DataType type, int64_t count) {
  return {Describe(id, type, {count, 1, 1, 1}, {1, 1, 1, 1}).Finalize(), {count, 1, 1, 1}};
}

Node HostScalar(int64_t id) {
  constexpr Dimensions kOne = {1, 1, 1, 1};
  return {Describe(id, DataType::kF32, kOne, kOne).Set(kTensorIsByValue, true).Finalize(), kOne};
}

// cuDNN knows attention by the graph's form, and runs it as one kernel that skips hidden tiles. So
// the operations, their order and their types are just those that its own front end gives it.
class GraphBuilder {
 public:
  explicit GraphBuilder(const Shape& shape) : shape_(shape) {}

  std::vector<Descriptor> Build() && {
    const Variant& variant = shape_.variant;
    const DataType in = ToDataType(variant.dtype);
    const int64_t queries = shape_.most_queries;
    const int64_t keys = shape_.most_keys;
    const Node q = Operand(kQ, in, shape_.heads, queries, variant.head_size);
    const Node k = Operand(kK, in, shape_.kv_heads, keys, variant.head_size);
    const Node v = Operand(kV, in, shape_.kv_heads, keys, variant.v_head_size);
    const Node out =
        Operand(kOut, ToDataType(variant.out_dtype), shape_.heads, queries, variant.v_head_size);
    const Node lse = Operand(kLse, DataType::kF32, shape_.heads, queries, 1);

    Node scores = Virtual(DataType::kF32, {shape_.pieces, shape_.heads, queries, keys});
    Multiply(q, k, scores, kMatmulColumns);
    scores = Apply(Pointwise::kMultiply, {scores, HostScalar(kScaleId)});
    if (ragged_) scores = HidePadding(scores);
    if (variant.form == Form::kRaggedCausal) scores = HideFuture(scores);
    const Node top = Reduce(Reduction::kMax, scores);
    const Node weights = Apply(Pointwise::kExp, {Apply(Pointwise::kSubtract, {scores, top})});
    const Node total = Reduce(Reduction::kSum, weights);
    Store(Operator(Pointwise::kAdd, DataType::kF32), {top, Apply(Pointwise::kLog, {total})}, lse);
    const Node shares = Virtual(in, weights.dimensions);
    Store(Operator(Pointwise::kDivide, DataType::kF32), {weights, total}, shares);
    Multiply(shares, v, out, kMatmulDepth);
    return std::move(operations_);
  }

 private:
  static constexpr int64_t kQueryAxis = 2;
  static constexpr int64_t kKeyAxis = 3;

  // K is described as its transpose.
  Node Operand(Tensor tensor, DataType type, int64_t heads, int64_t rows, int64_t size) const {
    const int64_t stride = shape_.strides[tensor];
    Dimensions dimensions = {shape_.pieces, heads, rows, size};
    Dimensions strides = {rows * stride, size, stride, 1};
    if (tensor == kK) {
      std::swap(dimensions[2], dimensions[3]);
      std::swap(strides[2], strides[3]);
    }
    Descriptor operand =
        Describe(DataId(tensor), type, dimensions, strides, tensor == kLse ? 4 : 16);
    if (ragged_) {
      operand.Set(kTensorRaggedOffsets,
                  List(OffsetsId(tensor), DataType::kI64, shape_.pieces + 1).tensor);
    }
    return {operand.Finalize(), dimensions};
  }

  Node Virtual(DataType type, const Dimensions& dimensions) {
    return {Describe(next_id_++, type, dimensions, Dense(dimensions))
                .Set(kTensorIsVirtual, true)
                .Finalize(),
            dimensions};
  }

  Node HidePadding(const Node& scores) {
    constexpr DataType kBool = DataType::kBool;
    const Node query = Index(scores, kQueryAxis, DataType::kI32);
    const Node key = Index(scores, kKeyAxis, DataType::kI32);
    const Node is_query = Apply(Pointwise::kBelow, {query, query_lengths_}, kBool);
    const Node is_key = Apply(Pointwise::kBelow, {key, key_lengths_}, kBool);
    const Node visible = Apply(Pointwise::kAnd, {is_query, is_key}, kBool);
    return Apply(Pointwise::kSelect, {scores, HostScalar(kPaddingScoreId), visible});
  }

  Node HideFuture(const Node& scores) {
    Node last_key = Index(scores, kQueryAxis, DataType::kF32);
    const Node key = Index(scores, kKeyAxis, DataType::kF32);
    last_key = Apply(Pointwise::kAdd, {last_key, key_lengths_}, DataType::kI32);
    last_key = Apply(Pointwise::kSubtract, {last_key, query_lengths_}, DataType::kI32);
    const Node visible = Apply(Pointwise::kAtLeast, {last_key, key}, DataType::kBool);
    return Apply(Pointwise::kSelect, {scores, HostScalar(kFutureScoreId), visible});
  }

  static Descriptor Operator(Pointwise mode, DataType math) {
    return Descriptor(DescriptorType::kPointwise)
        .Set(kPointwiseMode, mode)
        .Set(kPointwiseMathType, math);
  }

  void Store(Descriptor pointwise, std::initializer_list<Node> inputs, const Node& result) {
    constexpr Attribute kInputs[] = {kPointwiseX, kPointwiseB, kPointwiseT};
    Descriptor operation(DescriptorType::kPointwiseOperation);
    operation.Set(kPointwiseDescriptor, pointwise.Finalize()).Set(kPointwiseY, result.tensor);
    for (int i = 0; const Node& input : inputs) operation.Set(kInputs[i++], input.tensor);
    operations_.push_back(operation.Finalize());
  }

  Node Apply(Pointwise mode, std::initializer_list<Node> inputs, DataType type = DataType::kF32) {
    Node result = Virtual(type, inputs.begin()->dimensions);
    Store(Operator(mode, type), inputs, result);
    return result;
  }

  Node Index(const Node& of, int64_t axis, DataType math) {
    Node result = Virtual(DataType::kI32, of.dimensions);
    Store(Operator(Pointwise::kIndex, math).Set(kPointwiseAxis, axis), {of}, result);
    return result;
  }

  // Over the keys.
  Node Reduce(Reduction kind, const Node& input) {
    Dimensions dimensions = input.dimensions;
    dimensions[kKeyAxis] = 1;
    Node result = Virtual(DataType::kF32, dimensions);
    Descriptor reduction(DescriptorType::kReduction);
    reduction.Set(kReductionOperator, kind).Set(kReductionMathType, DataType::kF32);
    operations_.push_back(Descriptor(DescriptorType::kReductionOperation)
                              .Set(kReductionDescriptor, reduction.Finalize())
                              .Set(kReductionX, input.tensor)
                              .Set(kReductionY, result.tensor)
                              .Finalize());
    return result;
  }

  // `keys` names the dimension of the product that counts keys.
  void Multiply(const Node& a, const Node& b, const Node& result, Attribute keys) {
    Descriptor matmul(DescriptorType::kMatmul);
    matmul.Set(kMatmulMathType, DataType::kF32);
    Descriptor operation(DescriptorType::kMatmulOperation);
    operation.Set(kMatmulDescriptor, matmul.Finalize());
    operation.Set(kMatmulA, a.tensor).Set(kMatmulB, b.tensor).Set(kMatmulC, result.tensor);
    if (ragged_) operation.Set(kMatmulRows, query_lengths_.tensor).Set(keys, key_lengths_.tensor);
    operations_.push_back(operation.Finalize());
  }

  const Shape& shape_;
  const bool ragged_ = shape_.variant.form != Form::kDense;
  const Node query_lengths_ = List(kQueryLengthsId, DataType::kI32, shape_.pieces);
  const Node key_lengths_ = List(kKeyLengthsId, DataType::kI32, shape_.pieces);
  int64_t next_id_ = kFirstVirtualId;
  std::vector<Descriptor> operations_;
};

}  // namespace

Descriptor BuildGraph(Handle handle, const Shape& shape) {
  return Descriptor(DescriptorType::kOperationGraph)
      .Set(kGraphHandle, handle)
      .Set(kGraphOperations, GraphBuilder(shape).Build())
      .Finalize();
}

Descriptor Bind(const Arguments& arguments, Form form) {
  static constexpr float kHiddenScore = -INFINITY;
  std::vector<int64_t> ids;
  std::vector<const void*> pointers;
  const auto bind = [&](int64_t id, const void* pointer) {
    ids.push_back(id);
    pointers.push_back(pointer);
  };
  for (int tensor = 0; tensor < kTensors; ++tensor) bind(DataId(tensor), arguments.tensors[tensor]);
  bind(kScaleId, &arguments.scale);
  if (form != Form::kDense) {
    for (int i = 0; i < kTensors; ++i) bind(OffsetsId(i), arguments.offsets->of[i]);
    bind(kQueryLengthsId, arguments.lengths->queries);
    bind(kKeyLengthsId, arguments.lengths->keys);
    bind(kPaddingScoreId, &kHiddenScore);
  }
  if (form == Form::kRaggedCausal) bind(kFutureScoreId, &kHiddenScore);
  const std::array<const void*, 1> workspace = {arguments.workspace};
  return Descriptor(DescriptorType::kVariantPack)
      .Set(kPackIds, ids)
      .Set(kPackPointers, pointers)
      .Set(kPackWorkspace, workspace)
      .Finalize();
}

}  // namespace ringattn::kernels::cudnn
