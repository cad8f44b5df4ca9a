#include "ringattn/transports/links.h"

#include <cstdlib>
#include <string_view>

namespace ringattn::internal {

TransportKind KindTo(const Transport& transport, int peer) {
  const auto* mixed = dynamic_cast<const MixedTransport*>(&transport);
  return mixed != nullptr ? mixed->KindTo(peer) : transport.kind();
}

bool PeerCopiesDisabled() {
  const char* disable = std::getenv("NCCL_P2P_DISABLE");
  if (disable != nullptr && std::strtol(disable, nullptr, 0) == 1) return true;
  const char* level = std::getenv("NCCL_P2P_LEVEL");
  return level != nullptr && (std::string_view(level) == "LOC" || std::string_view(level) == "0");
}

}  // namespace ringattn::internal
