// Accepts connections, and greets each on a thread of its own, so that a silent one delays nobody.
#pragma once

#include <functional>
#include <thread>

#include "link/sockets.h"

namespace ringattn::worker {

// The result stops and waits for all its threads when it is destroyed. `handshake` must not take
// long.
std::jthread AcceptConnections(link::Descriptor listener,
                               std::function<void(link::Descriptor)> handshake);

}  // namespace ringattn::worker
