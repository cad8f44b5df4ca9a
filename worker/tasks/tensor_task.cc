#include "worker/tasks/tensor_task.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/status_macros.h"
#include "daemon/wire.h"
#include "daemon/wire_mask.h"
#include "kernels/convert.h"

namespace ringattn::worker {

using internal::Input;

TensorTask::TensorTask(const TaskContext& context)
    : context_(context),
      device_(*context.rank.device),
      layout_(daemon::LayoutOf(context.task)),
      spec_(daemon::FromProto(context.task.attention(),
                              daemon::FromProto(context.task.bias_dtype()))),
      bias_dtype_(daemon::FromProto(context.task.bias_dtype())) {
  const int64_t queries = RowsOf(internal::Side::kQuery);
  const int64_t element = SizeOf(spec_.dtype);
  inputs_[Input::Q].bytes = queries * spec_.heads * spec_.head_size * element;
  const auto& dense = spec_.dense_bias;
  inputs_[Input::BIAS].bytes =
      SizeOf(bias_dtype_) * (dense ? spec_.heads * dense->queries * dense->keys : table().size());
  if (!dense) table_bytes_ = std::make_unique<std::byte[]>(inputs_[Input::BIAS].bytes);
  out_.bytes = queries * spec_.heads * spec_.v_head_size * element;
  lse_.bytes = queries * spec_.heads * SizeOf(DType::kF32);
}

int64_t TensorTask::RowsOf(internal::Side side) const {
  const bool keys = side == internal::Side::kKey;
  const int rank = context_.group.rank;
  return internal::CountRows(
      layout_.shards ? (keys ? layout_.shards->keys : layout_.shards->queries)[rank]
                     : internal::ShardOf(keys ? spec_.kv_lengths : spec_.lengths, layout_, rank));
}

void TensorTask::ExpectKeys(int64_t rows) {
  inputs_[Input::K].bytes = rows * spec_.kv_heads * spec_.head_size * SizeOf(spec_.dtype);
  inputs_[Input::V].bytes = rows * spec_.kv_heads * spec_.v_head_size * SizeOf(spec_.dtype);
}

absl::Status TensorTask::Reserve() {
  for (Streamed* tensor : {&inputs_[Input::Q], &inputs_[Input::K], &inputs_[Input::V],
                           spec_.dense_bias ? &inputs_[Input::BIAS] : nullptr, &out_, &lse_}) {
    if (tensor == nullptr) continue;
    ASSIGN_OR_RETURN(tensor->buffer, device_.Allocate(tensor->bytes));
  }
  return absl::OkStatus();
}

bool TensorTask::wants_input() const {
  return std::ranges::any_of(inputs_, [](const Streamed& input) { return input.left() > 0; });
}

absl::Status TensorTask::Accept(const Input& input) {
  const std::string& data = input.data();
  if (!Input::Tensor_IsValid(input.tensor()) || std::ssize(data) > inputs_[input.tensor()].left()) {
    return absl::InternalError("an input does not fit its tensor");
  }
  Streamed& tensor = inputs_[input.tensor()];
  const int64_t offset = std::exchange(tensor.moved, tensor.moved + data.size());
  if (input.tensor() == Input::BIAS && !spec_.dense_bias) {
    std::memcpy(table_bytes_.get() + offset, data.data(), data.size());
    return absl::OkStatus();
  }
  return device_.Upload(tensor.buffer.data() + offset, data.data(), std::ssize(data));
}

bool TensorTask::has_output() const { return out_.left() + lse_.left() > 0; }

absl::Status TensorTask::TakeOutput(std::string& piece) {
  Streamed& tensor = out_.left() > 0 ? out_ : lse_;
  piece.resize(std::min(tensor.left(), daemon::kChunkBytes));
  const int64_t offset = std::exchange(tensor.moved, tensor.moved + piece.size());
  return device_.Download(piece.data(), tensor.buffer.data() + offset, std::ssize(piece));
}

std::vector<TaskTensor> TensorTask::inputs() const {
  const Streamed& bias = inputs_[Input::BIAS];
  return {inputs_[Input::Q].whole(), inputs_[Input::K].whole(), inputs_[Input::V].whole(),
          spec_.dense_bias ? bias.whole() : TaskTensor{table_bytes_.get(), bias.bytes, true}};
}

std::vector<TaskTensor> TensorTask::outputs() const { return {out_.whole(), lse_.whole()}; }

absl::StatusOr<internal::ValidSpec> TensorTask::CompleteSpec() {
  if (!table().empty()) {
    kernels::ToFloat(bias_dtype_, table_bytes_.get(), table().data(), std::ssize(table()));
  }
  return daemon::WithBlockMask(spec_, context_.task.attention());
}

AttentionTensors TensorTask::tensors() const {
  return {.q = {inputs_[Input::Q].buffer.data()},
          .k = {inputs_[Input::K].buffer.data()},
          .v = {inputs_[Input::V].buffer.data()},
          .out = {out_.buffer.data()},
          .lse = lse_.buffer.data<float>(),
          .dense_bias = inputs_[Input::BIAS].buffer.data()};
}

absl::Status TensorTask::NoteNonFinite(internal::Computed& computed) {
  if (!spec_.causal && !spec_.window && !context_.task.attention().has_block_mask()) {
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const bool finite,
                   device_.AllFinite(out_.buffer, spec_.dtype, out_.bytes / SizeOf(spec_.dtype)));
  computed.set_not_finite(!finite);
  return absl::OkStatus();
}

}  // namespace ringattn::worker
