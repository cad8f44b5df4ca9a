#include "ringattn/transports/transport.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "ringattn/exchange.h"
#include "ringattn/timeline.h"
#include "ringattn/transports/connect.h"

namespace ringattn::internal {

void Transport::MarkBegin(std::span<const Receive> receives, void* stream) {
  if (timeline_ == nullptr) return;
  int64_t bytes = 0;
  for (const Receive& receive : receives) bytes += receive.bytes;
  interval_ = timeline_->Begin(Track::kTransfer, bytes, stream);
}

void Transport::MarkEnd(void* stream) {
  if (timeline_ != nullptr) timeline_->End(interval_, stream);
}

absl::StatusOr<std::vector<std::string>> Meet(const TransportOptions& options, std::string own) {
  if (options.stop.stop_requested()) return TransportAborted();
  if (options.size == 1 && !options.rendezvous) return std::vector{std::move(own)};
  ASSIGN_OR_RETURN(std::vector<std::string> all, options.rendezvous(std::move(own)));
  if (std::ssize(all) != options.size) {
    return absl::InvalidArgumentError(
        absl::StrCat("the rendezvous gave ", all.size(), " entries for ", options.size, " ranks"));
  }
  return all;
}

absl::Status CheckRanks(const TransportOptions& options) {
  if (options.rank < 0 || options.rank >= options.size) {
    return absl::InvalidArgumentError(absl::StrCat(
        "rank is ", options.rank, ", but must be from 0 to below size, which is ", options.size));
  }
  if (options.size > 1 && !options.rendezvous) {
    return absl::InvalidArgumentError(
        absl::StrCat("rendezvous is not set, but size is ", options.size));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Transport>> Connect(kernels::Device& device,
                                                   const TransportOptions& options) {
  RETURN_IF_ERROR(CheckRanks(options));
  const TransportKind kind = options.kind;
  if (device.info().kind == DeviceKind::kCpu) {
    if (kind == TransportKind::kAuto || kind == TransportKind::kGloo) {
      return ConnectGloo(device, options);
    }
  } else {
#ifdef RINGATTN_CUDA
    if (kind == TransportKind::kAuto || kind == TransportKind::kPeerCopy) {
      return ConnectPeerCopy(device, options);
    }
    if (kind == TransportKind::kNccl) return ConnectNccl(device, options);
#endif
  }
  return absl::InvalidArgumentError(absl::StrCat("transport is ", std::string(Name(kind)),
                                                 ", which does not serve the device ",
                                                 std::string(Name(device.info().kind))));
}

absl::StatusOr<std::vector<std::byte>> AllGather(kernels::Device& device, const Group& group,
                                                 std::span<const std::byte> own) {
  const int64_t bytes = std::ssize(own);
  std::vector<std::byte> all(bytes * group.size());
  if (group.size() == 1 || bytes == 0) {
    std::copy(own.begin(), own.end(), all.begin());
    RETURN_IF_ERROR(Drain(device, group));
    return all;
  }
  ASSIGN_OR_RETURN(Exchange exchange,
                   Exchange::Create(device, group, std::ssize(all), group.size()));
  const int64_t offset = group.rank * bytes;
  RETURN_IF_ERROR(device.Upload(exchange.inbox(offset), own.data(), bytes));
  for (int rank = 0; rank < group.size(); ++rank) {
    if (rank == group.rank) continue;
    exchange.AddSend(rank, exchange.inbox(offset), bytes, offset);
    exchange.AddReceive(rank, rank * bytes, bytes);
  }
  RETURN_IF_ERROR(exchange.Start());
  RETURN_IF_ERROR(exchange.Finish());
  RETURN_IF_ERROR(Drain(device, group));
  RETURN_IF_ERROR(device.Download(all.data(), exchange.inbox(0), std::ssize(all)));
  return all;
}

absl::Status Drain(kernels::Device& device, const Group& group) {
  return group.transport != nullptr ? group.transport->Drain() : device.Synchronize();
}

}  // namespace ringattn::internal
