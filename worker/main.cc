// ringattn-worker: one rank of the service.
#include <malloc.h>

#include <cstdlib>

#include "base/status_macros.h"
#include "daemon/log.h"
#include "daemon/process.h"
#include "ringattn/transports/shared_gpu.h"
#include "worker/options.h"
#include "worker/rank.h"
#include "worker/session.h"
#include "worker/topology.h"

namespace ringattn::worker {
namespace {

// Has a batch's host buffers reused, and not faulted in again while the GPU waits. These are the
// highest thresholds that glibc would reach by itself.
void KeepFreedMemory() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
}

absl::Status Main(int argc, char** argv) {
  for (const auto& [name, value] : NcclDefaults(DescribeFabric())) {
    setenv(name.c_str(), value.c_str(), /*overwrite=*/0);
  }
  daemon::HandleSignals();
  daemon::SkipDeadlockChecks();
  ASSIGN_OR_RETURN(const Options options, ParseOptions(argc, argv));
  if (options.check_model) return encoder::CheckCheckpoint(options.model_folder);
  daemon::SetLogName(absl::StrCat("rank ", options.rank));
  if (options.device.kind == DeviceKind::kCuda) KeepFreedMemory();
  if (options.device.kind == DeviceKind::kCuda && options.device.sharers > 1) {
    daemon::Log("warning: ", options.device.sharers, " ranks share GPU ", options.device.ordinal,
                ", which tests a ring but is slower than one rank");
    // The transport would miss it, if the GPU's other ranks were absent from the first epoch.
    internal::PoseAsOwnHost(/*one_host=*/true);
  }
  ASSIGN_OR_RETURN(const auto rank, Rank::Open(options));
  if (rank->model != nullptr) {
    for (const std::string& warning : rank->model->info().warnings)
      daemon::Log("warning: ", warning);
    if (const encoder::WeightBytes& weights = rank->model->info().weight_bytes;
        weights.streamed > 0) {
      daemon::Log(weights.resident, " bytes of the weights are resident, and ", weights.streamed,
                  " are streamed from host memory");
    }
  }
  Serve(*rank);
}

}  // namespace
}  // namespace ringattn::worker

int main(int argc, char** argv) { ringattn::daemon::Exit(ringattn::worker::Main(argc, argv)); }
