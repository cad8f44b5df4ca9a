#include "ringattn/transports/links.h"

#include <atomic>
#include <cstdlib>
#include <string_view>

namespace ringattn::internal {
namespace {

std::atomic<bool> copies_were_lost = false;

}  // namespace

TransportKind KindTo(const Transport& transport, int peer) {
  const auto* mixed = dynamic_cast<const MixedTransport*>(&transport);
  return mixed != nullptr ? mixed->KindTo(peer) : transport.kind();
}

bool PeerCopiesDisabled() {
  // Then the setting is our own. The trials go on, so that ranks which join later learn of it too.
  if (copies_were_lost) return false;
  const char* disable = std::getenv("NCCL_P2P_DISABLE");
  if (disable != nullptr && std::strtol(disable, nullptr, 0) == 1) return true;
  const char* level = std::getenv("NCCL_P2P_LEVEL");
  return level != nullptr && (std::string_view(level) == "LOC" || std::string_view(level) == "0");
}

void NoteLostPeerCopies() {
  if (PeerCopiesDisabled()) return;
  copies_were_lost = true;
  if (std::getenv("NCCL_P2P_LEVEL") == nullptr) setenv("NCCL_P2P_DISABLE", "1", /*overwrite=*/0);
}

bool PeerCopiesWereLost() { return copies_were_lost; }

}  // namespace ringattn::internal
