#include "worker/gpus.h"

#ifdef RINGATTN_CUDA
#include <cuda_runtime_api.h>
#endif

#include <algorithm>
#include <fstream>
#include <functional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "kernels/device.h"

namespace ringattn::worker {
namespace {

// A rank has a thread that waits on the GPU, and NCCL's and gRPC's beside it.
constexpr int kFewestCores = 4;

// From a list like "0-23,48-71".
cpu_set_t ReadCores(const std::filesystem::path& path) {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  std::ifstream file(path);
  for (std::string range; std::getline(file, range, ',');) {
    const std::pair<std::string, std::string> ends = absl::StrSplit(range, '-');
    int first = 0;
    int last = 0;
    if (!absl::SimpleAtoi(ends.first, &first)) continue;
    if (!absl::SimpleAtoi(ends.second, &last)) last = first;
    for (int core = first; core <= std::min(last, CPU_SETSIZE - 1); ++core) CPU_SET(core, &cores);
  }
  return cores;
}

}  // namespace

std::vector<Gpu> VisibleGpus() {
  std::vector<Gpu> gpus(kernels::CountGpus());
#ifdef RINGATTN_CUDA
  // A GPU that does not answer here fails with its cause when it is opened.
  for (int ordinal = 0; ordinal < std::ssize(gpus); ++ordinal) {
    cudaDeviceProp properties{};
    char address[32] = {};
    cudaGetDeviceProperties(&properties, ordinal);
    cudaDeviceGetPCIBusId(address, sizeof address - 1, ordinal);
    gpus[ordinal] = {std::string(properties.uuid.bytes, sizeof properties.uuid.bytes), address};
  }
  cudaGetLastError();
#endif
  return gpus;
}

std::string ViewOf(const std::vector<Gpu>& gpus) {
  std::string uuids;
  for (const Gpu& gpu : gpus) uuids += gpu.uuid;
  return std::to_string(std::hash<std::string>()(uuids));
}

DeviceAssignment AssignDevice(int devices, int local_rank, std::optional<int> local_ranks) {
  const int ordinal = local_rank % devices;
  return {ordinal, local_ranks ? (*local_ranks - ordinal + devices - 1) / devices : 1};
}

std::optional<cpu_set_t> CoresNear(const Gpu& gpu, const cpu_set_t& allowed,
                                   const std::filesystem::path& sysfs) {
  cpu_set_t cores = ReadCores(sysfs / "bus/pci/devices" / absl::AsciiStrToLower(gpu.pci_address) /
                              "local_cpulist");
  CPU_AND(&cores, &cores, &allowed);
  if (CPU_COUNT(&cores) < kFewestCores || CPU_EQUAL(&cores, &allowed)) return std::nullopt;
  return cores;
}

void BindProcess(const cpu_set_t& cores) {
  // The calling thread goes first. A thread that has ended meanwhile needs no binding.
  sched_setaffinity(0, sizeof cores, &cores);
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task", unreadable)) {
    pid_t thread = 0;
    if (absl::SimpleAtoi(entry.path().filename().string(), &thread)) {
      sched_setaffinity(thread, sizeof cores, &cores);
    }
  }
}

}  // namespace ringattn::worker
