// Which way a transport takes to each peer, and the user's say in that.
#pragma once

#include "ringattn/transports/transport.h"

namespace ringattn::internal {

// A transport that leaves some peers to another.
class MixedTransport : public Transport {
 public:
  virtual TransportKind KindTo(int peer) const = 0;
};

// What carries messages to `peer`, and back.
TransportKind KindTo(const Transport& transport, int peer);

// Whether the environment forbids NCCL to copy straight between GPUs. Operators set that on hosts
// that lose such copies, so it binds peer-copy too.
bool PeerCopiesDisabled();

// Records that a copy between GPUs of this host did not arrive. NCCL's would not either, so it is
// told to go through the host's memory, unless the environment already says what it should do.
void NoteLostPeerCopies();
bool PeerCopiesWereLost();

}  // namespace ringattn::internal
