// What every transport must do, on any device.
#pragma once

#include "kernels/device.h"
#include "ringattn/transports/transport.h"

namespace ringattn::test {

// Collective. In each of many rounds, with no wait on the host between them, every rank sends two
// fresh messages to every rank, itself included, through the same inbox. DATA_LOSS if any is stale.
absl::Status CheckAllPairs(kernels::Device& device, internal::Transport& transport);

// Waits for a message that `peer` never sends, while another thread aborts the transport. Succeeds
// if the wait ends with ABORTED, and the transport stays failed.
absl::Status CheckAbort(internal::Transport& transport, int peer);

}  // namespace ringattn::test
