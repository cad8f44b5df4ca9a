#include "client/cpp/results.h"

#include <sys/mman.h>

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace ringattn::client {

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

}  // namespace ringattn::client
