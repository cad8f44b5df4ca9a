// The name of this host.
#pragma once

#include <unistd.h>

#include <array>
#include <climits>
#include <string>

namespace ringattn {

inline std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name = {};
  gethostname(name.data(), name.size());
  return name.data();
}

}  // namespace ringattn
