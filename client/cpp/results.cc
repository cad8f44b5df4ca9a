#include "client/cpp/results.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"

namespace ringattn::client {
namespace {

constexpr int kSmallestBlock = 64;

bool IsFinite(v1::DType dtype, std::span<const std::byte> values) {
  // The exponent lies in each value's last two bytes.
  const size_t size = dtype == v1::DTYPE_F32 ? 4 : 2;
  const uint16_t exponent = dtype == v1::DTYPE_F16 ? 0x7c00 : 0x7f80;
  for (size_t end = size; end <= values.size(); end += size) {
    uint16_t bits = 0;
    std::memcpy(&bits, &values[end - 2], 2);
    if ((bits & exponent) == exponent) return false;
  }
  return true;
}

}  // namespace

absl::Status BadReply(const std::string& what) {
  return absl::InternalError(absl::StrCat("the service sent ", what));
}

size_t BytesOf(const v1::TensorInfo& info) {
  size_t bytes = info.dtype() == v1::DTYPE_F32 ? 4 : 2;
  for (const int64_t extent : info.shape()) bytes *= extent;
  return bytes;
}

Tensor* FindResult(AttendResult& result, std::string_view name) {
  return name == "out" ? &result.out : name == "lse" ? &result.lse : nullptr;
}

absl::Status AllocateResults(const v1::ResultHeader& header, AttendResult& result) {
  for (const v1::TensorInfo& info : header.tensors()) {
    Tensor* tensor = FindResult(result, info.name());
    if (tensor == nullptr) continue;
    const size_t bytes = BytesOf(info);
    const size_t mapped = std::max<size_t>(bytes, 1);
    void* data = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) {
      return absl::ResourceExhaustedError(
          absl::StrCat("this host has no ", bytes, " bytes for ", info.name()));
    }
    madvise(data, mapped, MADV_HUGEPAGE);  // Faults in small pages cost more than the transfer.
    const std::shared_ptr<void> owner(data, [mapped](void* own) { munmap(own, mapped); });
    *tensor = {.dtype = info.dtype(),
               .shape = {info.shape().begin(), info.shape().end()},
               .data = Buffer({static_cast<std::byte*>(data), bytes}, owner)};
  }
  return absl::OkStatus();
}

void NoteNonFinite(const v1::AttentionOptions& options, const v1::Lengths& lengths,
                   AttendResult& result) {
  const std::vector<int64_t>& shape = result.lse.shape;
  const bool blocks = result.report.has_density();
  if (!(options.causal() || options.has_window() || blocks) || result.out.data.empty()) return;
  const bool padded = shape.size() == 3;
  const int64_t tokens = shape[shape.size() - 2];
  const int64_t rows = padded ? shape[0] * tokens : tokens;
  const size_t row_bytes = result.out.data.size() / rows;
  bool finite = true;
  const auto check = [&](int64_t row) {
    finite &= IsFinite(result.out.dtype, result.out.data.subspan(row * row_bytes, row_bytes));
  };
  for (int64_t first = 0, sequence = 0; first < rows; ++sequence) {
    const int64_t length =
        sequence < lengths.values_size() ? lengths.values(static_cast<int>(sequence)) : tokens;
    if (length > 0) {
      check(first);
      check(std::min(first + length, rows) - 1);
    }
    first += padded ? tokens : length;
  }
  if (options.has_window()) {
    const int64_t step = 1 + std::min(options.window().left(), rows) +
                         (options.causal() ? 0 : std::min(options.window().right(), rows));
    for (int64_t row = 0; row < rows; row += step) check(row);
  }
  for (int64_t row = 0; blocks && row < rows; row += kSmallestBlock) check(row);
  if (finite) return;
  result.report.add_notes(
      "warning: the result holds NaN or infinity. Such a value in K or V also spoils nearby rows "
      "that the mask hides it from, so the first bad row may lie before the bad input");
}

}  // namespace ringattn::client
