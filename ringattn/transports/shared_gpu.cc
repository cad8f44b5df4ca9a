#include "ringattn/transports/shared_gpu.h"

#include <unistd.h>

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "base/host_name.h"
#include "ringattn/transports/connect.h"

namespace ringattn::internal {

void PoseAsOwnHost(bool one_host) {
  setenv("NCCL_HOSTID", absl::StrCat(HostName(), "-", getpid()).c_str(), 0);
  if (!one_host) return;
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  setenv("NCCL_IB_DISABLE", "1", 0);
}

}  // namespace ringattn::internal
