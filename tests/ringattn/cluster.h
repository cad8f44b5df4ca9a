// Ranks as threads of one process.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "ringattn/transports/transport.h"

namespace ringattn::test {

// Runs body(rank) on a thread for each rank, and returns the failure that is most likely the cause.
absl::Status OnThreads(int ranks, const std::function<absl::Status(int)>& body);

// A rendezvous for each of `ranks` threads.
std::vector<internal::Rendezvous> ThreadRendezvous(int ranks);

class Cluster {
 public:
  // With no `transport`, ranks copy straight from each other's memory. That one works for any
  // number of ranks on one GPU, and checks each message's size and inbox offset. With
  // `paged`, CPUs take 8-bit jobs (paged_cpu.h).
  static absl::StatusOr<std::unique_ptr<Cluster>> Create(DeviceKind device, int ranks,
                                                         std::optional<TransportKind> transport,
                                                         bool paged = false);

  kernels::Device& device(int rank) { return *devices_[rank]; }
  internal::Transport& transport(int rank) { return *transports_[rank]; }

  // Runs `body` on the last `ranks` ranks, so that a job's ranks differ from the transport's.
  absl::Status Run(
      int ranks, const std::function<absl::Status(kernels::Device&, const internal::Group&)>& body);

 private:
  std::vector<std::unique_ptr<kernels::Device>> devices_;
  std::vector<std::unique_ptr<internal::Transport>> transports_;
};

}  // namespace ringattn::test
