#include "ringattn/binding/tensors.h"

#include <memory>
#include <span>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"

namespace ringattn::binding {
namespace {

absl::StatusOr<std::byte*> DataOf(const char* name, const DLTensor* tensor,
                                  const kernels::DeviceInfo& device) {
  if (tensor == nullptr) return absl::InvalidArgumentError(absl::StrCat(name, " is missing"));
  const DLDevice& place = tensor->device;
  const bool there = device.kind == DeviceKind::kCuda
                         ? place.device_type == kDLCUDA && place.device_id == device.ordinal
                         : place.device_type == kDLCPU || place.device_type == kDLCUDAHost;
  if (!there) return absl::InvalidArgumentError(absl::StrCat(name, " is not on ", device.name));
  return static_cast<std::byte*>(tensor->data) + tensor->byte_offset;
}

}  // namespace

absl::StatusOr<Rows> ToRows(const char* name, const DLTensor* tensor, const RowShape& shape,
                            const kernels::DeviceInfo& device) {
  ASSIGN_OR_RETURN(std::byte * data, DataOf(name, tensor, device));
  const std::span sizes(tensor->shape, tensor->ndim);
  const int heads = tensor->ndim - (shape.size > 0 ? 2 : 1);  // The dimension.
  bool fits = heads > 0 && tensor->dtype.bits == 8 * SizeOf(shape.dtype) &&
              tensor->dtype.code == (shape.dtype == DType::kBF16 ? kDLBfloat : kDLFloat) &&
              sizes[heads] == shape.heads && (shape.size == 0 || sizes.back() == shape.size);

  // Each dimension steps over all of the next, except that the first of the rows may leave a gap.
  int64_t rows = 1;
  int64_t row_stride = 0;
  int64_t step = 1;
  for (int i = tensor->ndim - 1; fits && i >= 0; --i) {
    if (i < heads) rows *= sizes[i];
    if (sizes[i] == 1 || tensor->strides == nullptr || shape.rows == 0) continue;
    if (i < heads && row_stride == 0) step = row_stride = tensor->strides[i];
    fits = tensor->strides[i] == step && step > 0;
    step *= sizes[i];
  }
  if (fits && rows == shape.rows) return Rows{data, row_stride};
  return absl::InvalidArgumentError(absl::StrCat(
      name, " is [", absl::StrJoin(sizes, ", "), "], but the plan is for ", shape.rows,
      " evenly spaced rows of ", shape.heads, " heads in ", std::string(Name(shape.dtype))));
}

absl::StatusOr<std::byte*> ToBytes(const char* name, const DLTensor* tensor, int64_t bytes,
                                   int64_t alignment, const kernels::DeviceInfo& device) {
  if (bytes == 0) return nullptr;
  ASSIGN_OR_RETURN(void* data, DataOf(name, tensor, device));
  size_t room = tensor->ndim == 1 ? tensor->shape[0] * tensor->dtype.bits / 8 : 0;
  if (std::align(alignment, bytes, data, room) == nullptr) {
    return absl::InvalidArgumentError(
        absl::StrCat(name, " has ", room, " bytes, but needs ", bytes, " aligned ones"));
  }
  return static_cast<std::byte*>(data);
}

}  // namespace ringattn::binding
