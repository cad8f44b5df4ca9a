// The GPUs that a worker sees, which of them it takes, and the cores beside that one.
#pragma once

#include <sched.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace ringattn::worker {

struct Gpu {
  std::string uuid;
  std::string pci_address;  // As in "0000:3B:00.0".
};

// By ordinal. None without a driver, and in a build without CUDA.
std::vector<Gpu> VisibleGpus();

// Short, and the same for workers of one host that see the same GPUs in the same order.
std::string ViewOf(const std::vector<Gpu>& gpus);

struct DeviceAssignment {
  int ordinal = 0;
  int sharers = 1;
  bool operator==(const DeviceAssignment&) const = default;
};

// Deals the `local_ranks` workers that see the same devices to them in turn. Without that count,
// a worker has its device to itself, as when a launcher shows each task one GPU.
DeviceAssignment AssignDevice(int devices, int local_rank, std::optional<int> local_ranks);

// Those of `allowed` that are on the GPU's NUMA node. Nothing if that is unknown, if it would
// change nothing, or if so few are left that the node's ranks would crowd them.
std::optional<cpu_set_t> CoresNear(const Gpu& gpu, const cpu_set_t& allowed,
                                   const std::filesystem::path& sysfs = "/sys");

// Binds every thread of this process, and so those to come. Linux then takes their memory from the
// same NUMA node.
void BindProcess(const cpu_set_t& cores);

}  // namespace ringattn::worker
