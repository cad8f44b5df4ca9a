#include "kernels/cudnn/trial.h"

#include <cmath>

#include "kernels/convert.h"
#include "kernels/cuda/runtime.h"

namespace ringattn::kernels::cudnn {
namespace {

// Every score of head h is h, and the values are 1 and 2 by turns.
constexpr int32_t kHeads = 2;
constexpr int32_t kLength = 256;
constexpr int32_t kRows = kLength + 2;

// [kRows, kHeads, size]
absl::StatusOr<Buffer> MakeTensor(Device& device, DType dtype, int64_t size,
                                  int (*value)(int row, int head)) {
  std::vector<float> values;
  for (int i = 0; i < kRows * kHeads; ++i) {
    values.resize(values.size() + size, static_cast<float>(value(i / kHeads, i % kHeads)));
  }
  std::vector<std::byte> stored(values.size() * SizeOf(dtype));
  FromFloat(dtype, values.data(), stored.data(), std::ssize(values));
  return device.AllocateFrom<std::byte>(stored);
}

absl::StatusOr<std::vector<float>> Fetch(Device& device, DType dtype, const Buffer& tensor) {
  std::vector<std::byte> stored(tensor.size());
  RETURN_IF_ERROR(device.Download(stored.data(), tensor.data(), tensor.size()));
  std::vector<float> values(tensor.size() / SizeOf(dtype));
  ToFloat(dtype, stored.data(), values.data(), std::ssize(values));
  return values;
}

// Rows outside the piece are still 0.
bool IsRight(const Variant& variant, const Piece& piece, const std::vector<float>& out,
             const std::vector<float>& lse) {
  const auto is_near = [](double got, double want) { return std::abs(got - want) < 0.02; };
  for (int i = 0; i < std::ssize(out); ++i) {
    const int vector = i / variant.v_head_size;
    const int query = vector / kHeads - piece.query_row;
    const bool inside = query >= 0 && query < kLength;
    const int keys = variant.form == Form::kRaggedCausal ? query + 1 : kLength;
    const int twos = keys / 2;
    if (!is_near(out[i], inside ? 1 + 1.0 * twos / keys : 0) ||
        !is_near(lse[vector], inside ? std::log(keys) + vector % kHeads : 0)) {
      return false;
    }
  }
  return true;
}

}  // namespace

absl::Status RunTrial(Device& device, const Variant& variant,
                      absl::FunctionRef<absl::Status(const Shape&, const Arguments&)> queue) {
  const int32_t first = variant.form == Form::kDense ? 0 : kRows - kLength;
  const Piece piece = {first, kLength, first, kLength};
  const int64_t size = variant.head_size;
  const int64_t v_size = variant.v_head_size;
  const RowStrides strides = {kHeads * size, kHeads * size, kHeads * v_size, kHeads * v_size,
                              kHeads};
  const auto zero = [](int, int) { return 0; };
  ASSIGN_OR_RETURN(const Buffer q,
                   MakeTensor(device, variant.dtype, size, [](int, int head) { return head; }));
  ASSIGN_OR_RETURN(const Buffer k,
                   MakeTensor(device, variant.dtype, size, [](int, int) { return 1; }));
  ASSIGN_OR_RETURN(const Buffer v, MakeTensor(device, variant.dtype, v_size,
                                              [](int row, int) { return 1 + row % 2; }));
  ASSIGN_OR_RETURN(const Buffer out, MakeTensor(device, variant.out_dtype, v_size, zero));
  ASSIGN_OR_RETURN(const Buffer lse, MakeTensor(device, DType::kF32, 1, zero));
  ASSIGN_OR_RETURN(const Buffer pieces, device.AllocateFrom<Piece>({&piece, 1}));
  ASSIGN_OR_RETURN(const Buffer batch, device.Allocate(sizeof(Batch)));
  ASSIGN_OR_RETURN(const Buffer workspace, device.Allocate(kWorkspaceBytes));

  RETURN_IF_CUDA_ERROR(DescribeBatch({pieces.data<Piece>(), 1}, strides, /*first_lse_row=*/0,
                                     batch.data<Batch>(), cuda::Activate(device)));
  RETURN_IF_ERROR(queue({variant, kHeads, kHeads, /*pieces=*/1, kLength, kLength, strides},
                        {.tensors = {q.data(), k.data(), v.data(), out.data(), lse.data()},
                         .offsets = &batch.data<Batch>()->offsets,
                         .lengths = &batch.data<Batch>()->all,
                         .workspace = workspace.data(),
                         .scale = 1.0F / static_cast<float>(size)}));
  ASSIGN_OR_RETURN(const std::vector<float> got, Fetch(device, variant.out_dtype, out));
  ASSIGN_OR_RETURN(const std::vector<float> got_lse, Fetch(device, DType::kF32, lse));
  if (IsRight(variant, piece, got, got_lse)) return absl::OkStatus();
  return absl::InternalError("cuDNN gave a wrong result in a trial of its attention");
}

}  // namespace ringattn::kernels::cudnn
