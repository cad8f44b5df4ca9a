#include "worker/routes/listener.h"

#include <chrono>
#include <future>
#include <list>
#include <system_error>

#include "daemon/log.h"

namespace ringattn::worker {

std::jthread AcceptConnections(link::Descriptor listener,
                               std::function<void(link::Descriptor)> handshake) {
  constexpr size_t kMaxHandshakes = 128;
  return std::jthread([listener = std::move(listener),
                       handshake = std::move(handshake)](const std::stop_token& stop) {
    std::list<std::future<void>> handshakes;
    while (!stop.stop_requested()) {
      absl::StatusOr<link::Descriptor> socket = link::Accept(listener);
      handshakes.remove_if([](const std::future<void>& running) {
        return running.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
      });
      if (!socket.ok() || handshakes.size() == kMaxHandshakes) continue;
      try {
        handshakes.push_back(std::async(std::launch::async, handshake, *std::move(socket)));
      } catch (const std::system_error& error) {
        daemon::Log("dropped a client's connection: ", error.what());
      }
    }
  });
}

}  // namespace ringattn::worker
