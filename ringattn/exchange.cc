#include "ringattn/exchange.h"

#include <utility>

#include "base/status_macros.h"
#include "ringattn/pacer.h"

namespace ringattn::internal {

absl::StatusOr<Exchange> Exchange::Create(kernels::Device& device, Group group, int64_t inbox_bytes,
                                          int64_t messages) {
  kernels::Buffer inbox;
  if (inbox_bytes > 0) {
    ASSIGN_OR_RETURN(inbox, group.transport != nullptr ? group.transport->ReserveInbox(inbox_bytes)
                                                       : device.AllocateWorkspace(inbox_bytes));
  }
  Exchange exchange(std::move(group), std::move(inbox));
  exchange.ReserveMessages(messages);
  return exchange;
}

void Exchange::ReserveMessages(int64_t messages) {
  sends_.reserve(messages);
  receives_.reserve(messages);
}

void Exchange::AddSend(int rank, const void* data, int64_t bytes, int64_t inbox_offset) {
  if (bytes > 0) sends_.push_back({group_.members[rank], data, bytes, inbox_offset});
}

void Exchange::AddReceive(int rank, int64_t inbox_offset, int64_t bytes) {
  if (bytes > 0) receives_.push_back({group_.members[rank], inbox(inbox_offset), bytes});
}

absl::Status Exchange::Start() {
  if (sends_.empty() && receives_.empty()) return absl::OkStatus();
  absl::Status status = group_.transport->Start(sends_, receives_);
  started_ = status.ok();
  sends_.clear();
  receives_.clear();
  return status;
}

absl::Status Exchange::Finish() {
  if (!std::exchange(started_, false)) return absl::OkStatus();
  const auto finish = [this] { return group_.transport->Finish(); };
  return group_.pacer != nullptr ? group_.pacer->AwaitPeers(finish) : finish();
}

void Exchange::Abandon() {
  sends_.clear();
  receives_.clear();
  if (group_.transport == nullptr) return;
  group_.transport->Abort();
  Finish().IgnoreError();
}

}  // namespace ringattn::internal
