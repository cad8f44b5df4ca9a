// Gathers the sends and receives of one exchange at a time, by a job's ranks and inbox offsets.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "ringattn/transports/transport.h"

namespace ringattn::internal {

// Empty messages are dropped, and an exchange with no message never reaches the transport.
class Exchange {
 public:
  // Reserves the inbox, and room for `messages` sends and as many receives.
  static absl::StatusOr<Exchange> Create(kernels::Device& device, Group group, int64_t inbox_bytes,
                                         int64_t messages);

  std::byte* inbox(int64_t offset) const { return inbox_.data() + offset; }
  Transport* transport() const { return group_.transport; }
  Pacer* pacer() const { return group_.pacer; }

  void ReserveMessages(int64_t messages);

  void AddSend(int rank, const void* data, int64_t bytes, int64_t inbox_offset);
  void AddReceive(int rank, int64_t inbox_offset, int64_t bytes);

  // As a transport's.
  absl::Status Start();
  absl::Status Finish();

  // After a failure that peers cannot know of: aborts the transport, so that it lets go of this
  // rank's memory, and nobody waits for a message that will not come.
  void Abandon();

 private:
  Exchange(Group group, kernels::Buffer inbox)
      : group_(std::move(group)), inbox_(std::move(inbox)) {}

  Group group_;
  kernels::Buffer inbox_;
  std::vector<Send> sends_;
  std::vector<Receive> receives_;
  bool started_ = false;
};

}  // namespace ringattn::internal
