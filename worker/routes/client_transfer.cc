#include "worker/routes/client_transfer.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "kernels/host_memory.h"
#include "link/rows.h"

namespace ringattn::worker {
namespace {

// A rank reads no command while it moves tensors, so a failed report is how it learns of the end.
constexpr absl::Duration kReportPeriod = absl::Milliseconds(100);
// What is copied from or to shared memory before another job may have the device.
constexpr int64_t kTurnBytes = int64_t{1} << 28;

// Copies `blocks` of a region's `host` to or from consecutive bytes of `tensor`, and waits.
absl::Status Copy(Rank& rank, bool inwards, Region& region, std::byte* host,
                  std::span<const link::Block> blocks, const TaskTensor& tensor, int64_t at) {
  kernels::Device& device = *rank.device;
  const auto copy = [&](const link::Block& block, std::byte* own) {
    std::byte* theirs = host + block.offset;
    if (!inwards) return device.Download(theirs, own, block.bytes());  // Outputs are not spaced.
    if (!tensor.on_host) {
      return kernels::UploadRows(device, own, theirs, block.pieces, block.piece_bytes,
                                 block.stride);
    }
    std::memcpy(own, theirs, block.bytes());  // Nor is a bias.
    return absl::OkStatus();
  };
  return rank.RunCopy([&] {
    if (device.info().kind == DeviceKind::kCuda) region.PinOnce();
    absl::Status status;
    for (const link::Block& block : blocks) {
      if (status.ok()) status = copy(block, tensor.data + at);
      at += block.bytes();
    }
    status.Update(device.Synchronize());
    return status;
  });
}

}  // namespace

ClientTransfer::ClientTransfer(Rank& rank, const internal::ClientTransfer& terms, ClientLink client,
                               Report report)
    : rank_(rank), terms_(terms), client_(std::move(client)), report_(std::move(report)) {
  if (client_.stream) {
    client_.stream->SetCancelCheck([this] { return ReportProgress(); },
                                   absl::Seconds(terms.idle_seconds()));
  }
}

absl::Status ClientTransfer::Fill(std::span<const TaskTensor> inputs) {
  return Move(Way::kIn, terms_.inputs(), inputs);
}

absl::Status ClientTransfer::Drain(std::span<const TaskTensor> outputs) {
  return Move(Way::kOut, terms_.outputs(), outputs);
}

absl::Status ClientTransfer::ReportProgress() {
  if (absl::Now() - last_report_ < kReportPeriod) return absl::OkStatus();
  last_report_ = absl::Now();
  return report_(false, client_.stream ? last_report_ - last_piece_ : absl::ZeroDuration());
}

absl::Status ClientTransfer::Move(Way way, const AllRows& rows,
                                  std::span<const TaskTensor> tensors) {
  last_report_ = absl::Now();
  for (int index = 0; index < std::ssize(tensors); ++index) {
    const v1::TensorRows& own =
        index < rows.size() ? rows[index] : v1::TensorRows::default_instance();
    int64_t bytes = 0;
    for (int run = 1; run < own.runs_size(); run += 2) bytes += own.runs(run) * own.row_bytes();
    if (bytes != tensors[index].bytes) return absl::InternalError("rows do not fit their tensor");
    if (bytes == 0) continue;
    RETURN_IF_ERROR(client_.stream ? Stream(way, tensors[index]) : Share(way, own, tensors[index]));
  }
  return report_(true, absl::ZeroDuration());
}

absl::Status ClientTransfer::Stream(Way way, const TaskTensor& tensor) {
  ASSIGN_OR_RETURN(const auto buffer, rank_.data_port->regions().BorrowBuffer());
  for (int64_t at = 0; at < tensor.bytes; at += std::ssize(buffer->bytes())) {
    const int64_t count = std::min(tensor.bytes - at, std::ssize(buffer->bytes()));
    const std::span<std::byte> piece = buffer->bytes().first(count);
    const link::Block block = {0, 1, count, count};
    last_piece_ = absl::Now();
    if (way == Way::kIn) RETURN_IF_ERROR(client_.stream->Receive(piece));
    RETURN_IF_ERROR(Copy(rank_, way == Way::kIn, *buffer, piece.data(), {&block, 1}, tensor, at));
    last_piece_ = absl::Now();
    if (way == Way::kOut) RETURN_IF_ERROR(client_.stream->Send(piece));
  }
  return absl::OkStatus();
}

absl::Status ClientTransfer::Share(Way way, const v1::TensorRows& rows, const TaskTensor& tensor) {
  const SharedTensor& shared = client_.tensors.at(rows.tensor());
  std::vector<link::Block> turn;
  int64_t copied = 0;
  int64_t listed = 0;
  return link::ForEachBlock(rows, kTurnBytes, [&](const link::Block& block) {
    turn.push_back(block);
    listed += block.bytes();
    if (listed - copied < kTurnBytes && listed < tensor.bytes) return absl::OkStatus();
    RETURN_IF_ERROR(Copy(rank_, way == Way::kIn, *shared.region, shared.data, turn, tensor,
                         std::exchange(copied, listed)));
    turn.clear();
    return ReportProgress();
  });
}

}  // namespace ringattn::worker
