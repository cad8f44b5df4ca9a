// The transports behind Connect, and what they share.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ringattn/transports/transport.h"

namespace ringattn::internal {

// A transport that notices its failures on a thread of its own.
class WatchedTransport : public Transport {
 public:
  // The first, if there has been one. From any thread, and without blocking.
  virtual absl::Status failure() = 0;
};

absl::StatusOr<std::unique_ptr<Transport>> ConnectGloo(kernels::Device& device,
                                                       const TransportOptions& options);
absl::StatusOr<std::unique_ptr<WatchedTransport>> ConnectNccl(kernels::Device& device,
                                                              const TransportOptions& options);
absl::StatusOr<std::unique_ptr<Transport>> ConnectPeerCopy(kernels::Device& device,
                                                           const TransportOptions& options);

// INVALID_ARGUMENT unless the options name a rank, and a way to meet the others.
absl::Status CheckRanks(const TransportOptions& options);

// One round of the rendezvous, with exactly one entry for each rank.
absl::StatusOr<std::vector<std::string>> Meet(const TransportOptions& options, std::string own);

inline absl::Status TransportAborted() { return absl::AbortedError("the transport was aborted"); }

}  // namespace ringattn::internal
