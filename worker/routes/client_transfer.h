// Moves a task's tensors between the rank's device and the client that came with its ticket.
#pragma once

#include <functional>
#include <span>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "worker/rank.h"
#include "worker/routes/data_port.h"
#include "worker/tasks/task.h"

namespace ringattn::worker {

// For the task's thread. It takes the device's only for copies, and never while it waits for the
// client.
class ClientTransfer {
 public:
  // Tells the coordinator whether a move has ended, and for how long no piece of it has. It fails
  // once the task is cancelled.
  using Report = std::function<absl::Status(bool ended, absl::Duration stalled)>;

  // `terms` outlives the transfer.
  ClientTransfer(Rank& rank, const internal::ClientTransfer& terms, ClientLink client,
                 Report report);
  ClientTransfer(const ClientTransfer&) = delete;
  ClientTransfer& operator=(const ClientTransfer&) = delete;

  // One tensor for each of the terms' inputs, or outputs, and any more are empty.
  absl::Status Fill(std::span<const TaskTensor> inputs);
  absl::Status Drain(std::span<const TaskTensor> outputs);

 private:
  enum class Way { kIn, kOut };
  using AllRows = google::protobuf::RepeatedPtrField<v1::TensorRows>;

  absl::Status Move(Way way, const AllRows& rows, std::span<const TaskTensor> tensors);
  absl::Status Stream(Way way, const TaskTensor& tensor);
  absl::Status Share(Way way, const v1::TensorRows& rows, const TaskTensor& tensor);
  absl::Status ReportProgress();

  Rank& rank_;
  const internal::ClientTransfer& terms_;
  ClientLink client_;
  const Report report_;
  absl::Time last_report_;
  absl::Time last_piece_;
};

}  // namespace ringattn::worker
